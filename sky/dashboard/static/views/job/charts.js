// The charts of a job's metrics, and of what it used.

import { usePolling } from "../../api.js";
import { bytes, duration, hasEnded, memory, number } from "../../format.js";
import { html } from "../../html.js";
import { Panel, RequestError } from "../../parts/basics.js";
import { LineChart } from "../../parts/charts.js";

const MOST_LINES = 8;
const TIME_STEPS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 604800, 2592000,
];
const clock = (seconds) => duration(seconds).replace(/ 0\w$/, "");

export function Metrics({ path, status, latest }) {
  const isOver = hasEnded(status);
  const { data, error } = usePolling(`${path}/metrics`, ({ unread }) => (unread ? 200 : isOver ? null : 2000), {
    dependencies: [isOver],
  });
  // A metric that one line gave, or whose lines were cut from the log, has a value and no history.
  const charted = data?.series.filter(({ x }) => x.length > 1) ?? [];
  const values = new Map([...(data?.series ?? []).map(({ name, y }) => [name, y.at(-1)]), ...Object.entries(latest)]);
  const shown = (name) => (values.get(name) === null ? "not finite" : number(values.get(name)));
  const single = [...values.keys()].filter(
    (name) => !charted.some((series) => series.name === name || series.axis === name),
  );
  return html`
    <${Panel} title="Metrics" detail=${data?.unread > 0 && `reading the log, ${bytes(data.unread)} to go`}>
      ${!data && html`<${RequestError} error=${error} />`}
      ${
        single.length > 0 &&
        html`<dl class="values">
          ${single.map(
            (name) =>
              html`<div key=${name}>
                <dt>${name}</dt>
                <dd>${shown(name)}</dd>
              </div>`,
          )}
        </dl>`
      }
      ${
        charted.length > 0 &&
        html`<div class="charts">
          ${charted.map(
            ({ name, axis, x, y }) =>
              html`<${LineChart}
                key=${name}
                title=${name}
                summary=${shown(name)}
                xLabel=${axis}
                lines=${[{ label: name, x, y }]}
              />`,
          )}
        </div>`
      }
      ${
        !values.size &&
        html`<p class="panel-text muted">
          A job gets charts here by printing lines such as <code>SKY_METRIC step=10 loss=0.31</code>.
        </p>`
      }
    <//>
  `;
}

export function Usage({ usage, status }) {
  const last = Math.max(0, ...(usage?.series ?? []).map((series) => series.attempt));
  const ranks = (usage?.series ?? []).filter((series) => series.attempt === last && series.seconds.length);
  const ofRanks = (pick) =>
    ranks.map((series) => ({ label: `rank ${series.rank}`, x: series.seconds, y: pick(series) }));
  const ofGpus = (pick) =>
    ranks.flatMap((series) =>
      series.gpus.map((gpu) => ({ label: `${series.host}:${gpu.gpu}`, x: series.seconds, y: pick(gpu) })),
    );
  const chart = (title, lines, options) =>
    lines.some((line) => line.y.some((value) => value !== null)) &&
    html`<${LineChart}
      key=${title}
      title=${title}
      lines=${lines.slice(0, MOST_LINES)}
      xLabel="time"
      formatX=${clock}
      xSteps=${TIME_STEPS}
      fromZero
      ...${options}
    />`;
  function memoryChart(title, lines, peak) {
    const [unit, mib] = peak < 1024 ? ["MiB", 1] : ["GiB", 1024];
    const scaled = lines.map((line) => ({ ...line, y: line.y.map((value) => (value === null ? null : value / mib)) }));
    return chart(`${title} in ${unit}`, scaled, {
      summary: `${memory(peak)} peak`,
      format: (value) => memory(value * mib),
    });
  }
  const percent = (value) => `${Math.round(value)}%`;
  const isCut = Math.max(ranks.length, ofGpus(() => []).length) > MOST_LINES;
  if (!ranks.length) {
    const why = hasEnded(status)
      ? "It has no charts, which need a job to run for a second or more."
      : "The first samples come a second after the job starts.";
    return html`<${Panel} title="Usage"
      ><p class="panel-text muted">
        ${usage && `${usage.cpu_seconds} CPU seconds, and ${memory(usage.peak_memory_mib)} of memory at the peak. `}${why}
      </p><//
    >`;
  }
  return html`
    <${Panel} title="Usage" detail=${isCut && `the first ${MOST_LINES} ranks and GPUs`}>
      <div class="charts">
        ${chart(
          "GPU load",
          ofGpus((gpu) => gpu.utilization),
          { summary: `${percent(usage.gpu_utilization)} mean`, format: percent, formatTick: percent, top: 100 },
        )}
        ${memoryChart(
          "GPU memory",
          ofGpus((gpu) => gpu.memory_mib),
          usage.peak_gpu_memory_mib,
        )}
        ${chart(
          "Busy CPUs",
          ofRanks((series) => series.cpus),
          { summary: `${usage.cpu_seconds.toFixed(1)} CPU seconds` },
        )}
        ${memoryChart(
          "Memory",
          ofRanks((series) => series.memory_mib),
          usage.peak_memory_mib,
        )}
      </div>
    <//>
  `;
}
