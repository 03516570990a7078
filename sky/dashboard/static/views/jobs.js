// The list of jobs, across clusters, managed jobs and history.

import { usePolling } from "../api.js";
import { count, duration, plural, pointText, resources } from "../format.js";
import { html } from "../html.js";
import {
  ClusterSelect,
  Dash,
  Empty,
  Loading,
  Progress,
  RequestError,
  SearchBox,
  SourceProblems,
  Status,
  StatusFilter,
  When,
  useTitle,
} from "../parts/basics.js";
import { Pager, SortHeader, Table } from "../parts/table.js";
import { MANAGED, jobLink, jobsLink, setParams, sweepLink, withQuery } from "../router.js";

const filterBy = (name) => (value) => setParams({ [name]: value, page: "" });

export function Jobs({ params }) {
  useTitle("Jobs");
  const inScope = (data) => data.sources.filter(({ name }) => !params.cluster || name === params.cluster);
  const isLoading = (data) => inScope(data).some((source) => source.is_loading);
  const { data, error } = usePolling(withQuery("jobs", params), (latest) => (isLoading(latest) ? 400 : 2000));
  const sources = data?.sources ?? [];
  return html`
    <header class="page-head"><h1>Jobs</h1></header>
    <div class="filters" role="search">
      <${SearchBox}
        label="Search jobs"
        placeholder="Search by name, id, host, user or parameter"
        value=${params.q}
        onChange=${filterBy("q")}
      />
      <${ClusterSelect} sources=${sources} value=${params.cluster} onChange=${filterBy("cluster")} />
      <label class="field">
        <input
          type="checkbox"
          checked=${params.points === "true"}
          onChange=${(event) => filterBy("points")(event.target.checked || "")}
        />
        List every job of a sweep
      </label>
    </div>
    <${RequestError} error=${error} />
    ${!data && !error && html`<${Loading} what="jobs" />`}
    ${
      data &&
      html`
        <${SourceProblems} sources=${inScope(data)} />
        <div class="panel">
          <${StatusFilter} counts=${data.jobs.counts} value=${params.status} onChange=${filterBy("status")} />
          ${
            data.jobs.rows.length
              ? html`
                  <${JobTable}
                    rows=${data.jobs.rows}
                    sort=${params.sort ?? "submitted"}
                    order=${params.order ?? "descending"}
                  />
                  <${Pager} page=${data.jobs.page} pages=${data.jobs.pages}>
                    ${plural(data.jobs.matching, "job")}${isLoading(data) && ` so far. Still fetching, of ${count(data.total)} in all…`}
                  <//>
                `
              : isLoading(data)
                ? html`<${Loading} what="jobs" />`
                : html`<${NoJobs} isFiltered=${params.q || params.status || params.cluster} />`
          }
        </div>
      `
    }
  `;
}

const NoJobs = ({ isFiltered }) =>
  isFiltered
    ? html`<${Empty} level="h2" title="No job matches"
        >Try fewer words, or <a href=${jobsLink()}>clear the filters</a>.<//
      >`
    : html`<${Empty} level="h2" title="No jobs yet">
        Submit one from a terminal, and it appears here.
        <code class="block">sky launch -c mine --workdir . --gpus 1 -- python train.py</code>
      <//>`;

function JobTable({ rows, sort, order }) {
  const header = (label, column, extra) =>
    html`<${SortHeader} label=${label} column=${column} sort=${sort} order=${order} ...${extra} />`;
  return html`
    <${Table} label="Jobs" className="jobs">
      <thead>
        <tr>
          ${header("ID", "id", { className: "job-id" })} ${header("Name", "name")} ${header("Status", "status")}
          ${header("Cluster", "cluster", { className: "wide" })}
          ${header("Resources", "resources", { className: "wide" })} ${header("User", "user", { className: "wider" })}
          ${header("Submitted", "submitted", { className: "wide", first: "descending" })}
          ${header("Duration", "duration", { className: "number wide", first: "descending" })}
        </tr>
      </thead>
      <tbody>
        ${rows.map((row) => html`<${Row} key="${row.cluster} ${row.job_id}" row=${row} />`)}
      </tbody>
    <//>
  `;
}

function Row({ row }) {
  const size = row.counts && Object.values(row.counts).reduce((sum, each) => sum + each, 0);
  const link = row.counts ? sweepLink(row.cluster, row.group) : jobLink(row.cluster, row.job_id);
  const cluster = row.cluster === MANAGED ? "managed" : row.cluster;
  return html`
    <tr>
      <td class="job-id id">${row.counts ? `${row.job_id}–${row.last_job_id}` : row.job_id}</td>
      <td class="name">
        <a href=${link}>${row.name ?? (row.counts ? `Sweep ${row.group}` : `Job ${row.job_id}`)}</a>
        ${row.counts && html`${" "}<span class="tag">sweep of ${count(size)}</span>`}
        ${
          !row.counts && row.group &&
          html`${" "}<a class="tag" href=${sweepLink(row.cluster, row.group)} title="Open its sweep">
            ${pointText(row.point)}
          </a>`
        }
        <span class="detail narrow"
          >${cluster} · ${resources(row.resources)} · <${When} epoch=${row.submitted_at}
        /></span>
        ${row.reason && html`<span class="detail" title=${row.reason}>${row.reason}</span>`}
      </td>
      <td><${Status} status=${row.status} />${row.counts && html`<${Progress} counts=${row.counts} />`}</td>
      <td class="wide">
        ${cluster}${row.hosts.length > 0 && html`<span class="detail hosts">${row.hosts.join(", ")}</span>`}
      </td>
      <td class="wide">${resources(row.resources) || html`<${Dash} />`}</td>
      <td class="wider">${row.user || html`<${Dash} />`}</td>
      <td class="wide"><${When} epoch=${row.submitted_at} /></td>
      <td class="number wide">${row.seconds === null ? html`<${Dash} />` : duration(row.seconds)}</td>
    </tr>
  `;
}
