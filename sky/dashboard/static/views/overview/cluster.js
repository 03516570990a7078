// One cluster in the overview, with its hosts, their GPUs, and who holds each.

import { ago, count, dollars, duration, plural, sentence, since } from "../../format.js";
import { html } from "../../html.js";
import { ActionButton } from "../../parts/actions.js";
import { Message, Notice, Status } from "../../parts/basics.js";
import { MANAGED, jobLink, jobsLink } from "../../router.js";

const CLUSTER_TONES = { UP: "succeeded", INIT: "waiting", PENDING: "waiting", STOPPED: "cancelled" };

export const isHeld = (gpu) => gpu.holders.some((holder) => !holder.is_outside);

export function gpuState(gpu) {
  if (!gpu.is_observed) return "unknown";
  if (isHeld(gpu)) return "held";
  return gpu.holders.length || gpu.other ? "taken" : "free";
}

/** Adds up the GPUs of some hosts, each of which maps a type to a number. */
export function gpuCounts(hosts) {
  const totals = new Map();
  for (const [type, number] of hosts.flatMap(Object.entries)) totals.set(type, (totals.get(type) ?? 0) + number);
  return [...totals].map(([type, number]) => `${number}× ${type}`).join(", ") || "no GPUs";
}

export function Cluster({ cluster }) {
  const { id, info, hosts, problem } = cluster;
  const target = { cluster: info.name, cluster_id: id };
  const names = [info.name, ...(cluster.companions ?? [])].join(" and ");
  const facts = [
    info.infra,
    info.machine,
    info.hourly_price !== null && info.status !== "STOPPED" && `${dollars(info.hourly_price)} an hour`,
    info.autostop_minutes !== null && `${info.autodown ? "ends" : "stops"} after ${info.autostop_minutes} idle min`,
    info.ends_at && `${duration(-since(info.ends_at))} left`,
  ];
  const running = cluster.running
    ? `${plural(cluster.running, "running job")} will be cancelled.`
    : "Any running jobs will be cancelled.";
  const isSilent = problem && info.status === "UP";
  const lastSeen = cluster.heard_at ? ` It was last seen ${ago(cluster.heard_at)}.` : "";
  return html`
    <section class="panel cluster" aria-label="Cluster ${info.name}">
      <header>
        <h2><a href=${jobsLink({ cluster: info.name })} title="Show its jobs">${info.name}</a></h2>
        <${Status}
          status=${isSilent ? "UNREACHABLE" : info.status}
          tone=${(!isSilent && CLUSTER_TONES[info.status]) || "failed"}
        />
        <span class="muted">${facts.filter(Boolean).join(" · ")}</span>
        <div class="tools">
          ${
            info.status !== "STOPPED" &&
            html`<${ActionButton}
              label="Stop"
              name="Stop ${info.name}"
              question="Stop ${names}?"
              consequence=${`${running} Its files, history and waiting jobs stay for \`sky start\`.`}
              confirm="Stop cluster"
              working="Stopping ${info.name}"
              command="sky stop ${info.name}"
              request=${{ action: "stop", ...target }}
            />`
          }
          <${ActionButton}
            label="Down"
            name="Down ${info.name}"
            question="Take ${names} down?"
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
      ${
        cluster.is_stopping &&
        html`<${Notice} tone="info" text="It is being stopped or taken down. If that was interrupted, do it again." />`
      }
      ${info.reason && info.status !== "UP" && html`<${Notice} tone="info" text=${sentence(info.reason)} />`}
      ${
        info.status === "STOPPED"
          ? html`<p class="panel-text muted">
              ${stoppedText(cluster)} <code>sky start ${info.name}</code> starts it again.
            </p>`
          : hosts.map((host, index) => html`<${Host} key=${index} host=${host} cluster=${cluster} target=${target} />`)
      }
      ${cluster.users.length > 1 && html`<${People} users=${cluster.users} />`}
    </section>
  `;
}

export const HeldCluster = ({ info, job_id }) => html`
  <section class="panel cluster" aria-label="Cluster ${info.name}">
    <header>
      <h2>${info.name}</h2>
      <${Status} status=${info.status} tone=${CLUSTER_TONES[info.status] ?? "failed"} />
      <span class="muted">${[info.infra, info.machine, gpuCounts(info.resources)].filter(Boolean).join(" · ")}</span>
    </header>
    <p class="panel-text muted">
      <a href=${jobLink(MANAGED, job_id)}>Managed job ${job_id}</a> holds this cluster, and releases it when it ends.
    </p>
  </section>
`;

function stoppedText({ hosts, waiting }) {
  const gpus = hosts.flatMap((host) => host.gpus).length;
  const jobs = waiting ? `, and ${plural(waiting, "waiting job")}` : "";
  return `It has ${plural(hosts.length, "host")} with ${plural(gpus, "GPU")}${jobs}.`;
}

function Host({ host, cluster, target }) {
  const pool = cluster.info.infra.split("/")[1];
  const verb = host.state === "drained" ? "resume" : "drain";
  const consequences = {
    drain:
      "Its running jobs finish, and no others start there until you resume it. " +
      "This holds for each of your clusters on the pool.",
    resume: "Jobs can start there again.",
  };
  return html`
    <section class="host" aria-label="Host ${host.name}">
      <header>
        <h3>${host.name}</h3>
        ${host.problem && html`<${Status} status="DOWN" tone="failed" />`}
        ${host.state !== "active" && html`<${Status} status=${host.state.toUpperCase()} tone="waiting" />`}
        ${
          host.cpus > 0 &&
          html`<span class="muted">${plural(host.cpus, "CPU")} · ${Math.round(host.memory_gib)} GiB${host.gpus.length ? "" : " · no GPUs"}</span>`
        }
        ${
          host.pool_name &&
          pool &&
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
          />`
        }
      </header>
      ${host.problem && html`<p class="problem"><${Message} text=${sentence(host.problem)} /></p>`}
      ${
        host.gpus.length > 0 &&
        html`<ul class="gpus" aria-label="GPUs of ${host.name}">
          ${host.gpus.map((gpu, index) => html`<${Gpu} key=${index} gpu=${gpu} isLoading=${cluster.is_loading} />`)}
        </ul>`
      }
    </section>
  `;
}

function Meter({ label, value, max, text }) {
  const isKnown = value !== null && max > 0;
  const reading = { "aria-valuenow": value, "aria-valuemax": max, "aria-valuetext": text };
  return html`
    <div class="meter">
      <span class="muted">${label}</span>
      <span class="reading">${isKnown ? text : "–"}</span>
      <span
        class="track"
        ...${isKnown && { role: "meter", "aria-label": label, ...reading }}
      >
        <span style=${{ width: `${isKnown ? Math.min(100, (100 * value) / max) : 0}%` }} />
      </span>
    </div>
  `;
}

function Gpu({ gpu, isLoading }) {
  const state = gpuState(gpu);
  const used = `${(gpu.memory_used_mib / 1024).toFixed(1)} / ${Math.round(gpu.memory_mib / 1024)} GiB`;
  const unseen = gpu.holders.length ? "As last seen" : "Not seen";
  const vacancy = { free: "Free", unknown: isLoading ? "Asking…" : unseen }[state];
  return html`
    <li class="gpu ${state}">
      <p class="gpu-name">
        <strong>${gpu.type}</strong> <span class="muted" title=${gpu.device}>GPU ${gpu.device.slice(0, 8)}</span>
      </p>
      <${Meter} label="Load" value=${gpu.utilization} max=${100} text="${gpu.utilization}%" />
      <${Meter} label="Memory" value=${gpu.memory_used_mib} max=${gpu.memory_mib} text=${used} />
      ${gpu.holders.map((holder) => html`<${Holder} key="${holder.cluster} ${holder.job_id}" holder=${holder} />`)}
      ${gpu.other && html`<p class="other">${sentence(gpu.other)}</p>`}
      ${vacancy && html`<p class="vacancy">${vacancy}</p>`}
    </li>
  `;
}

function Holder({ holder }) {
  const details = [
    holder.user,
    holder.share < 1 && `${Math.round(holder.share * 100)}%`,
    holder.preemptible && "preemptible",
  ];
  return html`
    <p class="holder">
      ${
        holder.is_outside
          ? html`<span>Job ${holder.job_id} in ${holder.cluster}</span>`
          : html`<a href=${jobLink(holder.cluster, holder.job_id)} title=${holder.name}
              ><span class="id">#${holder.job_id}</span> ${holder.name ?? "Job"}</a
            >`
      }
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
