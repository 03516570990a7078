// A job's record: what it ran, where, and when.

import { usePolling } from "../../api.js";
import { dateTime, dollars, duration, pointText, resources, since } from "../../format.js";
import { html } from "../../html.js";
import { Panel, Status } from "../../parts/basics.js";
import { jobLink, withQuery } from "../../router.js";

const code = (text) => text && html`<pre>${text}</pre>`;
const lines = (items) => items?.length > 0 && items.map((item) => html`<div>${item}</div>`);
const elapsed = ({ started_at, ended_at }) =>
  started_at && duration(ended_at ? ended_at - started_at : since(started_at));

export function Record({ cluster, job, isManaged }) {
  return html`<${Fields} title="Record" fields=${isManaged ? managedFields(job) : clusterFields(cluster, job)} />`;
}

/** What the list of jobs still knows of a job whose cluster does not answer. */
export function LastSeen({ cluster, id }) {
  const { data } = usePolling(withQuery("jobs", { cluster, q: `#${id}`, points: true }), () => null);
  const job = data?.jobs.rows.find((row) => row.job_id === Number(id));
  if (!job) return null;
  const fields = [
    ["Name", job.name],
    ["Status", html`<${Status} status=${job.status} />`],
    ["Reason", job.reason],
    ["Parameters", pointText(job.point)],
    ["Resources", resources(job.resources)],
    ["Hosts", job.hosts.join(", ")],
    ["User", job.user],
    ["Submitted", dateTime(job.submitted_at)],
  ];
  return html`<${Fields} title="As last seen" fields=${fields} />`;
}

function Fields({ title, fields: all }) {
  const fields = all.filter(([, value]) => value);
  return html`
    <${Panel} title=${title}>
      <dl class="record">
        ${fields.map(
          ([label, value]) =>
            html`<div key=${label} class=${value.type === "pre" ? "whole" : ""}>
              <dt>${label}</dt>
              <dd>${value}</dd>
            </div>`,
        )}
      </dl>
    <//>
  `;
}

const timeFields = (job) => [
  ["Submitted", dateTime(job.submitted_at)],
  ["Started", job.started_at && dateTime(job.started_at)],
  ["Ended", job.ended_at && dateTime(job.ended_at)],
  ["Duration", elapsed(job)],
  ["Exit code", job.exit_code !== null && String(job.exit_code)],
];

function clusterFields(cluster, job) {
  const variables = Object.entries(job.envs ?? job.point).map(([name, value]) => `${name}=${value}`);
  const links = (ids) => ids?.length > 0 && ids.map((id) => html`<a href=${jobLink(cluster, id)}>Job ${id}</a>${" "}`);
  const attempt = (one) =>
    `${one.number}. On ${one.hosts.join(", ")}, ${elapsed(one) || "0s"}: ${one.reason ?? (one.ended_at ? "succeeded" : "running")}`;
  const onEnd = job.on_end_result;
  return [
    ["Command", code(job.command)],
    ["Setup", code(job.setup)],
    ["Variables", code(variables.join("\n"))],
    ["Secrets", job.secret_names?.join(", ")],
    ["Resources", resources(job.resources) + (job.preemptible ? ", preemptible" : "")],
    ["Hosts", job.hosts?.join(", ")],
    ["GPUs", lines(job.gpus)],
    ["Image", job.image],
    [
      "Git commit",
      job.git_commit &&
        html`<code title=${job.git_commit}>${job.git_commit.slice(0, 12)}</code>${job.git_dirty && " with changes"}`,
    ],
    ["User", job.user],
    ["After", links(job.after)],
    ["After any", links(job.after_any)],
    ...timeFields(job),
    ["Attempts", job.attempts.length > 1 && lines(job.attempts.map(attempt))],
    ["On end", code(job.on_end)],
    ["Its result", onEnd && code(`${onEnd.problem ?? "succeeded"}\n${onEnd.output}`.trim())],
  ];
}

function managedFields(job) {
  const task = (one, index) => html`${one.name ?? `Task ${index + 1}`} <${Status} status=${one.status} />`;
  return [
    ["Parameters", code(pointText(job.point))],
    ["Resources", resources(job.pipeline[job.task - 1]?.resources ?? "")],
    ["Cluster", job.cluster],
    ["Infra", job.infra],
    ["Tasks", job.tasks > 1 && lines(job.pipeline.map(task))],
    ["Recoveries", String(job.recoveries)],
    ["Cost", job.cost > 0 && `${dollars(job.cost)}, for the clusters that it has released`],
    ...timeFields(job),
  ];
}
