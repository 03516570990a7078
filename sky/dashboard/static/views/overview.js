// The overview: every cluster, host and GPU, the jobs that wait, and what is being paid for.

import { usePolling } from "../api.js";
import { ago, count, dollars, duration, plural, resources, sentence, since } from "../format.js";
import { html } from "../html.js";
import { ActionButton } from "../parts/actions.js";
import { Empty, Loading, Message, Notice, Panel, RequestError, Stat, Status, useTitle } from "../parts/basics.js";
import { MANAGED, jobLink, jobsLink, sweepLink } from "../router.js";

const CLUSTER_TONES = { UP: "succeeded", INIT: "waiting", PENDING: "waiting", STOPPED: "cancelled" };
const MOST_CELLS = 48;

export function Overview() {
  useTitle("Overview");
  const { data, error } = usePolling("overview", ({ clusters }) => (clusters.some((one) => one.is_loading) ? 600 : 2000));
  return html`
    <h1 class="unseen">Overview</h1>
    <${RequestError} error=${error} />
    ${!data && !error && html`<${Loading} what="clusters" />`}
    ${data &&
    html`
      <${Totals} data=${data} />
      ${data.managed_problem && html`<${Notice} title="Managed jobs may be out of date." text=${data.managed_problem} />`}
      <div class="columns">
        <div class="stack">
          ${data.clusters.map((cluster) => html`<${Cluster} key=${cluster.id} cluster=${cluster} />`)}
          ${!data.clusters.length && html`<${NoClusters} hasHistory=${data.has_history} />`}
        </div>
        <div class="stack">
          <${Waiting} data=${data} />
          <${Costs} data=${data} />
        </div>
      </div>
    `}
  `;
}

const NoClusters = ({ hasHistory }) => html`
  <div class="panel">
    <${Empty} level="h2" title="No clusters">
      Start one from a terminal, and it appears here.
      <code class="block">sky launch -c mine --gpus 1 -- python train.py</code>
      ${hasHistory && html`<a href=${jobsLink()}>See the jobs of earlier clusters</a>`}
    <//>
  </div>
`;

function gpuState(gpu) {
  if (!gpu.is_observed) return "unknown";
  if (gpu.holders.some((holder) => !holder.is_outside)) return "held";
  return gpu.holders.length || gpu.other ? "taken" : "free";
}

function Totals({ data }) {
  const on = data.clusters.filter(({ info }) => info.status !== "STOPPED");
  const states = on.flatMap(({ hosts }) => hosts.flatMap(({ gpus }) => gpus.map(gpuState)));
  const having = (state) => states.filter((one) => one === state).length;
  const billed = data.costs.filter((cost) => cost.is_billed);
  const others = [[having("free"), "free"], [having("taken"), "unavailable"], [having("unknown"), "not seen"]];
  return html`
    <dl class="stats">
      <${Stat} label="GPUs in use" value=${count(having("held"))} unit="of ${count(states.length)}">
        ${states.length > 0 && states.length <= MOST_CELLS &&
        html`<span class="cells" aria-hidden="true">${states.map((state) => html`<i class=${state} />`)}</span>`}
        <span class=${states.length > 0 && states.length <= MOST_CELLS ? "unseen" : ""}>
          ${others.filter(([number]) => number).map(([number, word]) => `${count(number)} ${word}`).join(", ") || "none free"}
        </span>
      <//>
      <${Stat} label="Running" value=${count(data.running_jobs)} unit=${data.running_jobs === 1 ? "job" : "jobs"}>
        on ${plural(on.filter((cluster) => cluster.running).length, "cluster")}
      <//>
      <${Stat} label="Waiting" value=${count(data.waiting_jobs)} unit=${data.waiting_jobs === 1 ? "job" : "jobs"}>
        ${data.waiting.length ? `the oldest for ${duration(since(data.waiting[0].submitted_at))}` : "no queue"}
      <//>
      <${Stat} label="Paying now" value=${dollars(data.hourly_price)} unit="an hour">
        ${billed.length ? `for ${plural(billed.length, "cluster")}` : "nothing is rented"}
      <//>
      <${Stat} label="Spent so far" value=${dollars(data.spent)}>
        ${data.has_unknown_price ? "and some at unknown prices" : "an estimate"}
      <//>
    </dl>
  `;
}

function Cluster({ cluster }) {
  const { id, info, hosts, problem } = cluster;
  const target = { cluster: info.name, cluster_id: id };
  const facts = [
    info.infra,
    info.machine,
    info.hourly_price !== null && info.status !== "STOPPED" && `${dollars(info.hourly_price)} an hour`,
    info.autostop_minutes !== null && `${info.autodown ? "ends" : "stops"} after ${info.autostop_minutes} idle min`,
    info.ends_at && `${duration(-since(info.ends_at))} left`,
  ];
  const running = cluster.running ? `Its ${plural(cluster.running, "running job")} will be cancelled.` : "Any running jobs will be cancelled.";
  const isSilent = problem && info.status === "UP";
  const lastSeen = cluster.heard_at ? ` It was last seen ${ago(cluster.heard_at)}.` : "";
  return html`
    <section class="panel cluster" aria-label="Cluster ${info.name}">
      <header>
        <h2><a href=${jobsLink({ cluster: info.name })} title="Show its jobs">${info.name}</a></h2>
        <${Status} status=${isSilent ? "UNREACHABLE" : info.status} tone=${(!isSilent && CLUSTER_TONES[info.status]) || "failed"} />
        <span class="muted">${facts.filter(Boolean).join(" · ")}</span>
        <div class="tools">
          ${info.status !== "STOPPED" &&
          html`<${ActionButton}
            label="Stop"
            name="Stop ${info.name}"
            question="Stop ${info.name}?"
            consequence=${`${running} Its files, history and waiting jobs stay for \`sky start\`.`}
            confirm="Stop cluster"
            working="Stopping ${info.name}"
            command="sky stop ${info.name}"
            request=${{ action: "stop", ...target }}
          />`}
          <${ActionButton}
            label="Down"
            name="Down ${info.name}"
            question="Take ${info.name} down?"
            consequence=${`The cluster ends for good, and all its jobs are cancelled. Their records and logs are kept. ${
              cluster.is_ephemeral ? "Its disks are deleted, with any results on them." : "Results stay on its hosts."
            }`}
            confirm="Take cluster down"
            working="Taking ${info.name} down"
            command="sky down ${info.name}"
            request=${{ action: "down", ...target }}
          />
        </div>
      </header>
      ${problem && html`<${Notice} tone="bad" text=${problem + lastSeen} />`}
      ${info.reason && info.status !== "UP" && html`<${Notice} tone="info" text=${sentence(info.reason)} />`}
      ${info.status === "STOPPED"
        ? html`<p class="panel-text muted">${stoppedText(cluster)} <code>sky start ${info.name}</code> starts it again.</p>`
        : hosts.map((host, index) => html`<${Host} key=${index} host=${host} cluster=${cluster} target=${target} />`)}
      ${cluster.users.length > 1 && html`<${People} users=${cluster.users} />`}
    </section>
  `;
}

function stoppedText({ hosts, waiting }) {
  const gpus = hosts.flatMap((host) => host.gpus).length;
  const jobs = waiting ? `, and ${plural(waiting, "waiting job")}` : "";
  return `It has ${plural(hosts.length, "host")} with ${plural(gpus, "GPU")}${jobs}.`;
}

function Host({ host, cluster, target }) {
  const pool = cluster.info.infra.split("/")[1];
  const verb = host.state === "drained" ? "resume" : "drain";
  const consequences = {
    drain: "Its running jobs finish, and no others start there until you resume it. This holds for each of your clusters on the pool.",
    resume: "Jobs can start there again.",
  };
  return html`
    <section class="host" aria-label="Host ${host.name}">
      <header>
        <h3>${host.name}</h3>
        ${host.problem && html`<${Status} status="DOWN" tone="failed" />`}
        ${host.state !== "active" && html`<${Status} status=${host.state.toUpperCase()} tone="waiting" />`}
        ${host.cpus > 0 && html`<span class="muted">${plural(host.cpus, "CPU")} · ${Math.round(host.memory_gib)} GiB${host.gpus.length ? "" : " · no GPUs"}</span>`}
        ${host.pool_name && pool &&
        html`<${ActionButton}
          className="quiet small"
          label=${sentence(verb)}
          name="${sentence(verb)} ${host.name}"
          question="${sentence(verb)} ${host.name}?"
          consequence=${consequences[verb]}
          confirm="${sentence(verb)} host"
          isHarmless
          working="${verb === "drain" ? "Draining" : "Resuming"} ${host.name}"
          command="sky hosts ${verb} ${pool} ${host.pool_name}"
          request=${{ action: verb, host: host.pool_name, ...target }}
        />`}
      </header>
      ${host.problem && html`<p class="problem"><${Message} text=${sentence(host.problem)} /></p>`}
      ${host.gpus.length > 0 &&
      html`<ul class="gpus" aria-label="GPUs of ${host.name}">
        ${host.gpus.map((gpu, index) => html`<${Gpu} key=${index} gpu=${gpu} isLoading=${cluster.is_loading} />`)}
      </ul>`}
    </section>
  `;
}

function Meter({ label, value, max, text }) {
  const isKnown = value !== null && max > 0;
  return html`
    <div class="meter">
      <span class="muted">${label}</span>
      <span class="reading">${isKnown ? text : "–"}</span>
      <span class="track" ...${isKnown && { role: "meter", "aria-label": label, "aria-valuenow": value, "aria-valuemax": max, "aria-valuetext": text }}>
        <span style=${{ width: `${isKnown ? Math.min(100, (100 * value) / max) : 0}%` }} />
      </span>
    </div>
  `;
}

function Gpu({ gpu, isLoading }) {
  const state = gpuState(gpu);
  const used = `${(gpu.memory_used_mib / 1024).toFixed(1)} / ${Math.round(gpu.memory_mib / 1024)} GiB`;
  const vacancy = { free: "Free", unknown: isLoading ? "Asking…" : "Not seen" }[state];
  return html`
    <li class="gpu ${state}">
      <p class="gpu-name"><strong>${gpu.type}</strong> <span class="muted" title=${gpu.device}>GPU ${gpu.device.slice(0, 8)}</span></p>
      <${Meter} label="Load" value=${gpu.utilization} max=${100} text="${gpu.utilization}%" />
      <${Meter} label="Memory" value=${gpu.memory_used_mib} max=${gpu.memory_mib} text=${used} />
      ${gpu.holders.map((holder) => html`<${Holder} key="${holder.cluster} ${holder.job_id}" holder=${holder} />`)}
      ${gpu.other && html`<p class="other">${sentence(gpu.other)}</p>`} ${vacancy && html`<p class="vacancy">${vacancy}</p>`}
    </li>
  `;
}

function Holder({ holder }) {
  const details = [holder.user, holder.share < 1 && `${Math.round(holder.share * 100)}%`, holder.preemptible && "preemptible"];
  return html`
    <p class="holder">
      ${holder.is_outside
        ? html`<span>Job ${holder.job_id} in ${holder.cluster}</span>`
        : html`<a href=${jobLink(holder.cluster, holder.job_id)} title=${holder.name}><span class="id">${holder.job_id}</span> ${holder.name ?? "Job"}</a>`}
      ${" "}<span class="muted">${details.filter(Boolean).join(" · ")}</span>
    </p>
    ${holder.alerts.map((alert) => html`<p class="alert">${sentence(alert)}</p>`)}
  `;
}

const People = ({ users }) => html`
  <ul class="people" aria-label="People">
    ${users.map((share) => {
      const held = Object.values(share.holds).reduce((sum, each) => sum + each, 0);
      const waiting = share.waiting_jobs ? `, ${count(share.waiting_jobs)} waiting` : "";
      return html`<li title="${share.recent_gpu_hours.toFixed(2)} recent GPU hours, through ${share.cluster}">
        <strong>${share.user || share.cluster}</strong> <span class="muted">${plural(held, "GPU")}${waiting}</span>
      </li>`;
    })}
  </ul>
`;

function Waiting({ data }) {
  const unlisted = data.waiting_jobs - data.waiting.reduce((sum, row) => sum + row.count, 0);
  return html`
    <${Panel} title="Waiting" detail=${data.waiting_jobs > 0 && plural(data.waiting_jobs, "job")}>
      ${!data.waiting.length && html`<p class="panel-text muted">No job is waiting.</p>`}
      <ul class="rows">
        ${data.waiting.map((row) => {
          const cluster = row.cluster ?? MANAGED;
          const facts = [row.count > 1 && plural(row.count, "job"), resources(row.resources), row.cluster ?? "managed"];
          return html`
            <li key="${cluster} ${row.group ?? row.job_id}">
              <p class="line">
                <a href=${row.count > 1 ? sweepLink(cluster, row.group) : jobLink(cluster, row.job_id)}>
                  <span class="id">${row.job_id}</span> ${row.name ?? "Job"}
                </a>
                <span class="muted">${duration(since(row.submitted_at))}</span>
              </p>
              <p class="muted">${facts.filter(Boolean).join(" · ")}</p>
              ${row.reason && html`<p class="why"><${Message} text=${sentence(row.reason)} /></p>`}
            </li>
          `;
        })}
        ${unlisted > 0 && html`<li><a href=${jobsLink({ status: "waiting" })}>${count(unlisted)} more</a></li>`}
      </ul>
    <//>
  `;
}

const Costs = ({ data }) => html`
  <${Panel} title="Cost" detail=${data.costs.length > 0 && "without disks and traffic"}>
    ${!data.costs.length && html`<p class="panel-text muted">You have rented no machines, so nothing has been spent.</p>`}
    <ul class="rows">
      ${data.costs.map((cost) => {
        const price = cost.hourly_price === null ? "unknown price" : `${dollars(cost.hourly_price)} an hour`;
        return html`
          <li>
            <p class="line"><strong>${cost.name}</strong> <strong>${cost.cost === null ? "unknown" : dollars(cost.cost)}</strong></p>
            <p class="line muted">
              <span>${[cost.infra, cost.machine].filter(Boolean).join(" · ")}</span>
              <span class=${cost.is_billed ? "billed" : ""}>${cost.is_billed ? price : "not running"}</span>
            </p>
          </li>
        `;
      })}
    </ul>
  <//>
`;
