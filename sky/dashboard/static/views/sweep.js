// One sweep: its progress, a plot of one column against another, and a table of its parameters and metrics.

import { usePolling } from "../api.js";
import { count, duration, number, plural, pointText } from "../format.js";
import { html } from "../html.js";
import { ActionButton } from "../parts/actions.js";
import {
  Dash,
  Empty,
  Loading,
  Panel,
  Progress,
  RequestError,
  Select,
  SourceProblems,
  Stat,
  Status,
  StatusFilter,
  useTitle,
} from "../parts/basics.js";
import { ScatterPlot } from "../parts/charts.js";
import { Pager, SortHeader, Table } from "../parts/table.js";
import { MANAGED, jobLink, jobPath, jobsLink, setParams, sourceName, withQuery } from "../router.js";

const LABELS = { "job.id": "ID", "job.status": "Status", "job.duration": "Duration" };
const labelOf = (column) => LABELS[column.key] ?? column.name;

export function Sweep({ cluster, id, params }) {
  const path = withQuery(`sweeps/${jobPath(cluster, id)}`, params);
  const { data, error } = usePolling(path, ({ source }) => (source.is_loading ? 700 : 2000));
  const table = data?.table;
  const title = table?.name ?? `Sweep ${id}`;
  useTitle(title);
  return html`
    <header class="page-head">
      <nav class="crumbs" aria-label="Breadcrumb">
        <a href=${jobsLink()}>Jobs</a><a href=${jobsLink({ cluster })}>${sourceName(cluster)}</a
        ><span>Sweep ${data?.group ?? id}</span>
      </nav>
      <h1>${title}</h1>
      ${table && !data.source.has_ended && html`<${Actions} cluster=${cluster} sweep=${data} />`}
    </header>
    <${RequestError} error=${error} />
    ${data && html`<${SourceProblems} sources=${[data.source]} />`}
    ${!table && !error && !data?.source.problem && html`<${Loading} what="the sweep" />`}
    ${
      table &&
      html`
        <${Totals} cluster=${cluster} table=${table} />
        <div class="stack">
          <${Plot} cluster=${cluster} table=${table} />
          <${Points} cluster=${cluster} table=${table} status=${params.status} isLoading=${data.source.is_loading} />
        </div>
      `
    }
  `;
}

function Actions({ cluster, sweep }) {
  const { running = 0, waiting = 0, failed = 0, cancelled = 0 } = sweep.table.counts;
  const isManaged = cluster === MANAGED;
  const jobs = { job_id: sweep.group, whole_sweep: true };
  const target = { cluster, cluster_id: sweep.cluster_id, ...jobs };
  return html`
    <div class="tools">
      ${
        failed + cancelled > 0 &&
        !isManaged &&
        html`<${ActionButton}
          label="Rerun failed jobs"
          question="Run ${plural(failed + cancelled, "job")} again?"
          consequence="The jobs that failed or were cancelled are queued as a new sweep, with the code that they had."
          confirm="Rerun jobs"
          isHarmless
          secrets=${sweep.secret_names}
          working="Queueing the jobs"
          command="sky rerun ${cluster} ${sweep.group}"
          request=${{ action: "rerun", ...target }}
          linkTo=${(first) => jobLink(cluster, first)}
        />`
      }
      ${
        running + waiting > 0 &&
        html`<${ActionButton}
          label="Cancel sweep"
          question="Cancel the whole sweep?"
          consequence="${count(running)} running and ${count(waiting)} waiting jobs will be cancelled. Those that have ended keep their results."
          confirm="Cancel sweep"
          working="Cancelling sweep ${sweep.group}"
          command=${isManaged ? null : `sky cancel ${cluster} -g ${sweep.group}`}
          request=${isManaged ? { action: "cancel-managed", ...jobs } : { action: "cancel", ...target }}
        />`
      }
    </div>
  `;
}

function Totals({ cluster, table }) {
  const { running = 0, waiting = 0, succeeded = 0, failed = 0, cancelled = 0 } = table.counts;
  const ended = succeeded + failed + cancelled;
  const { best, best_by } = table;
  return html`
    <dl class="stats">
      <${Stat} label="Progress" value=${count(ended)} unit="of ${count(ended + running + waiting)} ended"
        ><${Progress} counts=${table.counts}
      /><//>
      <${Stat} label="Succeeded" value=${count(succeeded)}
        >${count(failed)} failed${cancelled > 0 && `, ${count(cancelled)} cancelled`}<//
      >
      <${Stat} label="Elapsed" value=${table.seconds === null ? "–" : duration(table.seconds)}
        >${count(running)} running, ${count(waiting)} waiting<//
      >
      <${Stat} label=${best ? `Best ${best_by}` : "Best result"} value=${best ? number(best.metrics[best_by]) : "–"}>
        ${best ? html`<a href=${jobLink(cluster, best.job_id)}>Job ${best.job_id}</a> · ${pointText(best.point)}` : "no metrics yet"}
      <//>
    </dl>
  `;
}

function Plot({ cluster, table }) {
  const { plot, columns } = table;
  const plotLabel = (column) => (column.key === "job.duration" ? "Duration in seconds" : labelOf(column));
  const options = columns.map((column) => [column.key, plotLabel(column)]);
  const labels = Object.fromEntries(options);
  const tools = html`
    <${Select} label="Y axis" value=${plot.y} options=${options} onChange=${(y) => setParams({ y })} />
    <${Select} label="X axis" value=${plot.x} options=${options} onChange=${(x) => setParams({ x })} />
  `;
  return html`
    <${Panel}
      title="Plot"
      tools=${tools}
      detail=${plot.left_out > 0 && `a sample of ${count(plot.points.length)} jobs`}
    >
      ${
        plot.points.length
          ? html`<${ScatterPlot}
              points=${plot.points}
              xLabel=${labels[plot.x]}
              yLabel=${labels[plot.y]}
              bestId=${table.best?.job_id}
              onPick=${(picked) => location.assign(jobLink(cluster, picked))}
            />`
          : html`<${Empty} title="Nothing to plot yet"
              >A job reports a metric by printing a line such as <code>SKY_METRIC loss=0.31</code>.<//
            >`
      }
    <//>
  `;
}

function Points({ cluster, table, status, isLoading }) {
  const { columns, rows, sort, order } = table;
  const alignment = ({ kind, key }) => (kind === "metric" || key === "job.duration" ? "number" : "");
  function cell(row, { kind, name, key }) {
    const own = (values) => (Object.hasOwn(values, name) ? values[name] : null);
    if (kind === "parameter") return own(row.point);
    if (kind === "metric") return own(row.metrics) === null ? null : number(row.metrics[name]);
    if (key === "job.status") return html`<span title=${row.reason}><${Status} status=${row.status} /></span>`;
    if (key === "job.duration") return row.seconds === null ? null : duration(row.seconds);
    return html`<a href=${jobLink(cluster, row.job_id)} aria-label="Job ${row.job_id}">${row.job_id}</a>
      ${row.job_id === table.best?.job_id && html`${" "}<span class="tag best">best</span>`}`;
  }
  return html`
    <section class="panel" aria-label="Jobs of the sweep">
      <${StatusFilter}
        counts=${table.counts}
        value=${status}
        onChange=${(chosen) => setParams({ status: chosen, page: "" })}
      />
      ${
        rows.length
          ? html`<${Table} label="Parameters and metrics">
              <thead>
                <tr>
                  ${columns.map(
                    (column) =>
                      html`<${SortHeader}
                        key=${column.key}
                        label=${labelOf(column)}
                        column=${column.key}
                        sort=${sort}
                        order=${order}
                        first=""
                        className=${alignment(column)}
                      />`,
                  )}
                </tr>
              </thead>
              <tbody>
                ${rows.map(
                  (row) =>
                    html`<tr key=${row.job_id}>
                      ${columns.map(
                        (column) =>
                          html`<td key=${column.key} class=${alignment(column)}>${cell(row, column) ?? html`<${Dash} />`}</td>`,
                      )}
                    </tr>`,
                )}
              </tbody>
            <//>`
          : html`<${Empty} title="No job has this status">Choose another one above.<//>`
      }
      ${
        (table.pages > 1 || isLoading) &&
        html`<${Pager} page=${table.page} pages=${table.pages}>${isLoading && "Still fetching the other jobs…"}<//>`
      }
    </section>
  `;
}
