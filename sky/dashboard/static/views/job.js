// One job: its record, log, charts, files and ports.

import { usePolling } from "../api.js";
import { hasEnded, sentence, statusGroup } from "../format.js";
import { html } from "../html.js";
import { ActionButton } from "../parts/actions.js";
import { Empty, Loading, Message, Notice, RequestError, Status, useTitle } from "../parts/basics.js";
import { MANAGED, jobLink, jobPath, jobsLink, sourceName, sweepLink } from "../router.js";
import { Metrics, Usage } from "./job/charts.js";
import { Files } from "./job/files.js";
import { Log } from "./job/log.js";
import { Ports } from "./job/ports.js";
import { LastSeen, Record } from "./job/record.js";

const NOTICE_TONES = { failed: "bad", waiting: "warning", running: "warning" };

export function Job({ cluster, id, params }) {
  const path = `jobs/${jobPath(cluster, id)}`;
  // A job that has ended is still asked about, since a node may deliver the end of its log late.
  const every = ({ managed, record }) => (hasEnded((managed ?? record).status) ? 15000 : 1000);
  const { data, error } = usePolling(path, every, { patience: 12000 });
  const job = data && (data.managed ?? data.record);
  const title = job?.name ?? `Job ${id}`;
  useTitle(job?.name ? `${job.name} (job ${id})` : title);
  if (!data && [400, 404].includes(error?.status)) {
    return html`<${Empty} level="h1" title="There is no such job">
      ${error.status === 404 && html`<${Message} text=${error.message} />`} <a href=${jobsLink()}>See all jobs</a>
    <//>`;
  }
  const isManaged = cluster === MANAGED;
  return html`
    <header class="page-head">
      <nav class="crumbs" aria-label="Breadcrumb">
        <a href=${jobsLink()}>Jobs</a
        ><a href=${jobsLink({ cluster })}>${sourceName(cluster)}</a>
        ${job?.group && html`<a href=${sweepLink(cluster, job.group)}>Sweep ${job.group}</a>`}<span>Job ${id}</span>
      </nav>
      <h1>${title}</h1>
      ${job && html`<${Status} status=${job.status} /><${Actions} cluster=${cluster} job=${job} data=${data} />`}
    </header>
    <${RequestError} error=${error} />
    ${!data && !error && html`<${Loading} what="the job" />`}
    ${!data && error && html`<${LastSeen} cluster=${cluster} id=${id} />`}
    ${
      job?.reason &&
      html`<${Notice} tone=${NOTICE_TONES[statusGroup(job.status)] ?? "info"} text=${sentence(job.reason)} />`
    }
    ${Object.values(job?.alerts ?? {}).map((alert) => html`<${Notice} text=${sentence(alert)} />`)}
    ${
      data &&
      html`
        <div class="columns">
          <div class="stack">
            <${Log}
              path=${path}
              streams=${data.streams}
              notes=${data.notes}
              status=${job.status}
              hosts=${isManaged ? [] : (job.hosts ?? [])}
              params=${params}
            />
            <${Metrics} path=${path} status=${job.status} latest=${job.metrics ?? {}} />
            ${!isManaged && html`<${Usage} usage=${job.usage} status=${job.status} />`}
            ${
              !isManaged && job.started_at &&
              html`<${Files} path=${path} job=${job} nodes=${data.nodes} params=${params} />`
            }
          </div>
          <div class="stack">
            <${Record} cluster=${cluster} job=${job} isManaged=${isManaged} />
            ${!isManaged && job.status === "RUNNING" && html`<${Ports} path=${path} />`}
          </div>
        </div>
      `
    }
  `;
}

function Actions({ cluster, job, data }) {
  const id = job.job_id;
  const isManaged = cluster === MANAGED;
  const target = { cluster, cluster_id: data.cluster_id, job_id: id };
  const consequence = job.started_at
    ? "Its processes get TERM, and then KILL after their grace period."
    : "It leaves the queue without running.";
  if (data.cluster_status === "ENDED") return null;
  return html`
    <div class="tools">
      ${
        hasEnded(job.status) &&
        !isManaged &&
        html`<${ActionButton}
          label="Rerun"
          question="Run job ${id} again?"
          consequence="A new job is queued, with the command and the code that this one had."
          confirm="Rerun job"
          isHarmless
          secrets=${job.secret_names}
          working="Queueing job ${id} again"
          command="sky rerun ${cluster} ${id} --only"
          request=${{ action: "rerun", ...target }}
          linkTo=${(queued) => jobLink(cluster, queued)}
        />`
      }
      ${
        !hasEnded(job.status) &&
        html`<${ActionButton}
          label="Cancel job"
          question="Cancel job ${id}?"
          consequence=${isManaged ? `${consequence} Any cluster that was started for it is released.` : consequence}
          confirm="Cancel job"
          working="Cancelling job ${id}"
          command=${isManaged ? `sky jobs cancel ${id}` : `sky cancel ${cluster} ${id}`}
          request=${isManaged ? { action: "cancel-managed", job_id: id } : { action: "cancel", ...target }}
        />`
      }
    </div>
  `;
}
