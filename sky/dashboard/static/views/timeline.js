// The timeline: a lane for each GPU, with a bar for each job that held it.

import { usePolling } from "../api.js";
import { dateTime, duration, naturally, sentence, statusGroup } from "../format.js";
import { html } from "../html.js";
import {
  ClusterSelect,
  Empty,
  Loading,
  Notice,
  Panel,
  RequestError,
  Select,
  SourceProblems,
  useTitle,
} from "../parts/basics.js";
import { MANAGED, jobLink, setParams, withQuery } from "../router.js";

const PERIODS = [
  ["", "Fit the last day's jobs"],
  ["0.25", "15 minutes"],
  ["1", "1 hour"],
  ["6", "6 hours"],
  ["24", "24 hours"],
  ["168", "7 days"],
  ["720", "30 days"],
];
const TICK_SECONDS = [
  10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000, 7776000,
];
const MOST_TICKS = 6;
const MOST_LEVELS = 8;

export function Timeline({ params }) {
  useTitle("Timeline");
  const { data, error } = usePolling(withQuery("timeline", params), ({ is_loading }) => (is_loading ? 600 : 2000));
  const sources = data?.sources.filter(({ name }) => name !== MANAGED) ?? [];
  return html`
    <header class="page-head">
      <h1>Timeline</h1>
      <p class="muted">Which job held which GPU</p>
    </header>
    <div class="filters">
      <${ClusterSelect} sources=${sources} value=${params.cluster} onChange=${(cluster) => setParams({ cluster })} />
      <${Select}
        label="Period"
        value=${params.hours ?? ""}
        options=${PERIODS}
        onChange=${(hours) => setParams({ hours })}
      />
      <ul class="key" aria-label="Colours">
        ${["running", "succeeded", "failed", "cancelled"].map(
          (group) => html`<li class=${group}>${sentence(group)}</li>`,
        )}
      </ul>
    </div>
    <${RequestError} error=${error} />
    ${!error && (!data || (data.is_loading && !data.clusters.length)) && html`<${Loading} what="the timeline" />`}
    ${
      data &&
      html`
        <${SourceProblems} sources=${sources.filter(({ name }) => !params.cluster || name === params.cluster)} />
        <div class="stack">
          ${data.clusters.map(
            (one) => html`<${ClusterLanes} key=${one.cluster} ...${one} start=${data.start} end=${data.end} />`,
          )}
          ${
            !data.clusters.length &&
            !data.is_loading &&
            html`<div class="panel">
              <${Empty} level="h2" title="No job ran in this period">Choose a longer period, or another cluster.<//>
            </div>`
          }
        </div>
      `
    }
  `;
}

/** Returns round times within the period, by the local clock. */
function ticks(start, end) {
  const step = TICK_SECONDS.find((seconds) => (end - start) / seconds <= MOST_TICKS) ?? TICK_SECONDS.at(-1);
  const zone = new Date(end * 1000).getTimezoneOffset() * 60;
  const style =
    step >= 86400
      ? { month: "short", day: "numeric" }
      : { timeStyle: step < 60 ? "medium" : "short", hourCycle: "h23" };
  const found = [];
  for (let at = Math.ceil((start - zone) / step) * step + zone; at < end; at += step) {
    found.push({ at, label: new Date(at * 1000).toLocaleString([], style) });
  }
  return found;
}

function ClusterLanes({ cluster, lanes, cut_before, start, end }) {
  const percent = (at) => (100 * (Math.min(end, Math.max(start, at)) - start)) / (end - start);
  const marks = ticks(start, end).filter(({ at }) => percent(at) > 4 && percent(at) < 92);
  return html`
    <${Panel} title=${cluster} className="timeline">
      ${
        cut_before &&
        html`<${Notice}
          tone="info"
          text="Only the latest jobs are drawn. Those that ended before ${dateTime(cut_before)} are left out."
        />`
      }
      <div class="lanes">
        <div class="ticks" aria-hidden="true">
          ${marks.map(
            ({ at, label }) => html`<span key=${at} style=${{ left: `${percent(at)}%` }}><span>${label}</span></span>`,
          )}
          <span class="now"><span>now</span></span>
        </div>
        ${lanes
          .toSorted((a, b) => naturally(a.label, b.label))
          .map(
            (lane) => html`<${Lane} key=${lane.label} lane=${lane} cluster=${cluster} percent=${percent} end=${end} />`,
          )}
      </div>
    <//>
  `;
}

/** Gives each span the lowest level that is free, so that jobs which share a GPU lie one above another. */
function levelsOf(spans, now) {
  const ends = [];
  return spans.map((span) => {
    const free = ends.findIndex((end) => end <= span.start);
    const level = free >= 0 ? free : Math.min(ends.length, MOST_LEVELS - 1);
    ends[level] = Math.max(ends[level] ?? 0, span.end ?? now);
    return level;
  });
}

function Lane({ lane, cluster, percent, end }) {
  const levels = levelsOf(lane.spans, end);
  const [, name, type] = lane.label.match(/^(.*?)(?: \(([^()]*)\))?$/s);
  return html`
    <div class="lane" role="group" aria-label=${lane.label}>
      <p title=${lane.label}><strong>${name}</strong> <span class="muted">${type}</span></p>
      <div class="spans" style=${{ "--levels": Math.max(0, ...levels) + 1 }}>
        ${lane.spans.map((span, index) => {
          const [left, right] = [percent(span.start), percent(span.end ?? end)];
          const title = `Job ${span.job_id}${span.name ? ` (${span.name})` : ""}`;
          const length = duration((span.end ?? end) - span.start);
          const label = `${title}, ${span.status}, for ${length} from ${dateTime(span.start)}`;
          return html`<a
            key="${span.job_id} ${span.start}"
            class="span ${statusGroup(span.status)}"
            href=${jobLink(cluster, span.job_id)}
            aria-label=${label}
            title=${label}
            style=${{ left: `${left}%`, width: `${right - left}%`, "--level": levels[index] }}
            ><span>#${span.job_id} ${span.name}</span></a
          >`;
        })}
      </div>
    </div>
  `;
}
