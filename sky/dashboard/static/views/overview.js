// The overview: every cluster, host and GPU, the jobs that wait, and what is being paid for.

import { usePolling } from "../api.js";
import { count, dollars, duration, plural, resources, sentence, since } from "../format.js";
import { html } from "../html.js";
import { Empty, Loading, Message, Notice, Panel, RequestError, Stat, useTitle } from "../parts/basics.js";
import { MANAGED, jobLink, jobsLink, sweepLink } from "../router.js";
import { Cluster, HeldCluster, gpuCounts, gpuState, isHeld } from "./overview/cluster.js";

const MOST_CELLS = 48;

export function Overview() {
  useTitle("Overview");
  const every = ({ clusters }) => (clusters.some((cluster) => cluster.is_loading) ? 300 : 2000);
  const { data, error } = usePolling("overview", every);
  return html`
    <h1 class="unseen">Overview</h1>
    <${RequestError} error=${error} />
    ${data ? html`<${Content} data=${data} />` : !error && html`<${Loading} what="clusters" />`}
  `;
}

function Content({ data }) {
  const hasClusters = data.clusters.length + data.held.length > 0;
  const clusters = html`
    <div class="stack">
      ${data.clusters.map((cluster) => html`<${Cluster} key=${cluster.id} cluster=${cluster} />`)}
      ${data.held.map((held) => html`<${HeldCluster} key=${held.info.name} ...${held} />`)}
      ${!hasClusters && html`<${NoClusters} hasHistory=${data.has_history} />`}
      <${UnusedHosts} key="unused" clusterCount=${data.clusters.length} />
    </div>
  `;
  if (!hasClusters && !data.costs.length) return clusters;
  return html`
    <${Totals} data=${data} />
    ${data.managed_problem && html`<${Notice} title="Managed jobs may be out of date." text=${data.managed_problem} />`}
    <div class="columns">
      ${clusters}
      <div class="stack">
        <${Waiting} data=${data} />
        <${Costs} data=${data} />
      </div>
    </div>
  `;
}

const NoClusters = ({ hasHistory }) => html`
  <div class="panel">
    <${Empty} level="h2" title="No clusters">
      Start one from a terminal, and it appears here.
      <code class="block">sky launch -c mine --workdir . --gpus 1 -- python train.py</code>
      ${hasHistory && html`<a href=${jobsLink()}>See the jobs of earlier clusters</a>`}
    <//>
  </div>
`;

function UnusedHosts({ clusterCount }) {
  const { data } = usePolling("unused-hosts", () => 10000, { dependencies: [clusterCount] });
  if (!data?.length) return null;
  const row = ({ pool, host, gpus }) => html`
    <li class="line">
      <span><strong>${host}</strong> <span class="muted">${gpus && gpuCounts([gpus])}</span></span>
      <code>sky launch --infra ssh/${pool}</code>
    </li>
  `;
  return html`<${Panel} title="Hosts in no cluster" className="unused"
    ><ul class="rows">
      ${data.map(row)}
    </ul><//
  >`;
}

function Totals({ data }) {
  const on = data.clusters.filter(({ info }) => info.status !== "STOPPED");
  const gpus = on.flatMap(({ hosts }) => hosts.flatMap((host) => host.gpus));
  const states = gpus.map(gpuState);
  const having = (state) => states.filter((one) => one === state).length;
  const busy = on.filter((cluster) => cluster.running).length + data.held.length;
  const billed = data.costs.filter((cost) => cost.is_billed);
  const hasCells = states.length > 0 && states.length <= MOST_CELLS;
  const others = [
    [having("free"), "free"],
    [having("taken"), "unavailable"],
    [having("unknown"), "not seen"],
  ];
  return html`
    <dl class="stats">
      <${Stat} label="GPUs in use" value=${count(gpus.filter(isHeld).length)} unit="of ${count(states.length)}">
        ${
          hasCells &&
          html`<span class="cells" aria-hidden="true">${states.map((state) => html`<i class=${state} />`)}</span>`
        }
        <span class=${hasCells ? "unseen" : ""}>
          ${
            others
              .filter(([number]) => number)
              .map(([number, word]) => `${count(number)} ${word}`)
              .join(", ") || (states.length ? "none free" : "no running cluster has any")
          }
        </span>
      <//>
      <${Stat} label="Running" value=${count(data.running_jobs)} unit=${data.running_jobs === 1 ? "job" : "jobs"}>
        ${busy ? `on ${plural(busy, "cluster")}` : "all is idle"}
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
                  <span class="id">#${row.job_id}</span> ${row.name ?? "Job"}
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
    ${
      !data.costs.length &&
      html`<p class="panel-text muted">You have rented no machines, so nothing has been spent.</p>`
    }
    <ul class="rows">
      ${data.costs.map((cost) => {
        const price = cost.hourly_price === null ? "unknown price" : `${dollars(cost.hourly_price)} an hour`;
        return html`
          <li>
            <p class="line">
              <strong>${cost.name}</strong> <strong>${cost.cost === null ? "unknown" : dollars(cost.cost)}</strong>
            </p>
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
