// Line charts and scatter plots. uPlot draws them on a canvas, and is loaded only when a view has one.

import { useEffect, useRef, useState } from "preact/hooks";
import { naturally, number } from "../format.js";
import { html } from "../html.js";
import { theme, themeColor } from "../theme.js";

const COLOURS = 8;
const FONT = "11px Inter, system-ui, sans-serif";
const HOVER_PIXELS = 24;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const tickText = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact.format(value) : number(value));

function axis(format, extra = {}) {
  return {
    stroke: themeColor("muted"),
    font: FONT,
    grid: { stroke: themeColor("line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => (tick === null ? "" : format(tick))),
    ...extra,
  };
}

const widestLabel = (_, labels) => 18 + 6.5 * Math.max(2, ...(labels ?? []).map((label) => label.length));

/** Keeps one plot in an element. New data updates it in place, and a change of `shape` or of theme makes it anew. */
function usePlot(makeOptions, data, shape) {
  const element = useRef();
  const [plot, setPlot] = useState(null);
  const latest = useRef();
  latest.current = data;
  const currentTheme = theme.use();
  useEffect(() => {
    let made, isGone;
    const observer = new ResizeObserver(([{ contentRect }]) =>
      made.setSize({ width: contentRect.width, height: made.height }),
    );
    import("uplot").then(({ default: uPlot }) => {
      if (isGone) return;
      const options = { width: element.current.clientWidth, legend: { show: false }, ...makeOptions(uPlot) };
      made = new uPlot(options, latest.current, element.current);
      observer.observe(element.current);
      setPlot(made);
    });
    return () => {
      isGone = true;
      observer.disconnect();
      made?.destroy();
    };
  }, [shape, currentTheme]);
  useEffect(() => {
    if (plot?.root.isConnected) plot.setData(data);
  }, [plot, JSON.stringify(data)]);
  return element;
}

/** Puts lines with different x values on one axis. A line skips an undefined value, and breaks at a null one. */
function aligned(lines) {
  const xs = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const values = lines.map((line) => new Map(line.x.map((x, index) => [x, line.y[index]])));
  return [xs, ...values.map((byX) => xs.map((x) => byX.get(x)))];
}

/** Each of `lines` has a `label`, and the lists `x` and `y`. `top` fixes the top of an axis that begins at zero. */
export function LineChart({
  title,
  lines,
  summary,
  xLabel,
  formatX = tickText,
  format = number,
  formatTick = tickText,
  xSteps,
  fromZero,
  top,
}) {
  const [hovered, setHovered] = useState(null);
  const data = aligned(lines);
  const options = (uPlot) => ({
    height: 150,
    padding: [10, 16, 0, 0],
    cursor: { y: false, drag: { x: false, y: false } },
    scales: {
      x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
      y: fromZero ? { range: (_, __, high) => [0, top ?? uPlot.rangeNum(0, high || 1, 0.1, true)[1]] } : {},
    },
    axes: [
      axis(formatX, { size: 26, grid: { show: false }, space: 64, incrs: xSteps ?? wholeSteps(data[0]) }),
      axis(formatTick, { size: widestLabel, space: 30 }),
    ],
    series: [
      {},
      ...lines.map((_, index) => {
        const colour = themeColor(`series-${index % COLOURS}`);
        const fill = fromZero && lines.length === 1 ? colour.replace("rgb(", "rgba(").replace(")", ", 0.1)") : null;
        return {
          stroke: colour,
          fill,
          width: 1.75,
          points: { show: (plot) => plot.data[0].length < 3, size: 6, fill: colour },
        };
      }),
    ],
    hooks: { setCursor: [(plot) => setHovered(plot.cursor.idx ?? null)] },
  });
  const element = usePlot(options, data, lines.length);
  const isHovered = hovered !== null && hovered < data[0].length;
  const valueOf = (index) => {
    const value = data[index + 1].slice(0, isHovered ? hovered + 1 : undefined).findLast((one) => one !== undefined);
    return value == null ? "–" : format(value);
  };
  const readout = isHovered && lines.length === 1 ? valueOf(0) : (summary ?? valueOf(0));
  return html`
    <figure class="chart">
      <figcaption><span>${title}</span> <strong>${readout}</strong></figcaption>
      <div ref=${element} class="canvas" role="img" aria-label="Chart of ${title} against ${xLabel}" />
      <div class="legend">
        ${
          lines.length > 1 &&
          lines.map(
            ({ label }, index) =>
              html`<span
                ><i
                  style=${{ background: `var(--series-${index % COLOURS})` }}
                />${label}${isHovered && ` ${valueOf(index)}`}</span
              >`,
          )
        }
        <span class="x-label">${xLabel}${isHovered && ` ${formatX(data[0][hovered])}`}</span>
      </div>
    </figure>
  `;
}

/** Returns the steps for an axis of whole numbers, which must not get ticks between them. */
function wholeSteps(values) {
  return values.every(Number.isInteger)
    ? [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power))
    : undefined;
}

/** Says how values lie on an axis: as categories if any is text, and logarithmically if they span over 30 to 1. */
function scaleFor(values) {
  if (values.some((value) => typeof value === "string")) {
    const names = [...new Set(values.map(String))].sort(naturally);
    const places = new Map(names.map((name, index) => [name, index]));
    return {
      shape: names,
      place: (value) => places.get(String(value)),
      scale: { range: () => [-0.5, names.length - 0.5] },
      axis: { incrs: wholeSteps([]), values: (_, ticks) => ticks.map((tick) => names[tick]?.slice(0, 16) ?? "") },
    };
  }
  const distinct = [...new Set(values)].sort((a, b) => a - b);
  const [low, middle, high] = [distinct[0], distinct[(distinct.length - 1) >> 1], distinct.at(-1)];
  // Evenly spaced values, such as ids, keep a linear axis however wide their range.
  const isLog = low > 0 && high / low > 30 && middle < high / 5;
  const padded = (from, to) => {
    const margin = (to - from || Math.abs(to) || 1) * 0.07;
    return [from - margin, to + margin];
  };
  const steps = wholeSteps(distinct);
  const powersOfTen = (_, __, from, to) => {
    const first = Math.ceil(Math.log10(from));
    return Array.from({ length: Math.floor(Math.log10(to)) - first + 1 }, (_, index) => Number(`1e${first + index}`));
  };
  return {
    isLog,
    shape: [isLog, Boolean(steps)],
    place: (value) => value,
    scale: isLog
      ? { distr: 3, range: (_, from, to) => padded(Math.log(from), Math.log(to)).map(Math.exp) }
      : { range: (_, from, to) => padded(from, to) },
    axis: isLog ? { splits: powersOfTen, filter: (_, ticks) => ticks } : steps ? { incrs: steps } : {},
  };
}

/** Each of `points` is a job's id, its x and its y. A click on a point passes its id to `onPick`. */
export function ScatterPlot({ points, xLabel, yLabel, bestId, onPick }) {
  const [hoveredId, setHoveredId] = useState(null);
  const [across, up] = [1, 2].map((field) => scaleFor(points.map((point) => point[field])));
  const sorted = points.toSorted((a, b) => across.place(a[1]) - across.place(b[1]));
  const data = [
    sorted.map(([, x]) => across.place(x)),
    sorted.map(([, , y]) => up.place(y)),
    sorted.map(([id, , y]) => (id === bestId ? up.place(y) : null)),
  ];
  const latest = useRef();
  latest.current = sorted;

  function nearest(plot) {
    const { left, top } = plot.cursor;
    const distances = plot.data[0].map((x, index) =>
      Math.hypot(plot.valToPos(x, "x") - left, plot.valToPos(plot.data[1][index], "y") - top),
    );
    const least = Math.min(...distances);
    return left >= 0 && least < HOVER_PIXELS ? latest.current[distances.indexOf(least)]?.[0] : null;
  }

  const dots = (colour, size) => ({
    paths: () => null,
    points: { show: true, size, width: 1, stroke: themeColor("surface"), fill: themeColor(colour) },
  });
  const options = () => ({
    height: 280,
    padding: [12, 20, 0, 0],
    cursor: { x: false, y: false, points: { show: false }, drag: { x: false, y: false } },
    scales: { x: { time: false, ...across.scale }, y: up.scale },
    axes: [axis(tickText, { size: 28, space: 80, ...across.axis }), axis(tickText, { size: widestLabel, ...up.axis })],
    series: [{}, dots("series-0", 10), dots("succeeded", 14)],
    hooks: { setCursor: [(plot) => setHoveredId(nearest(plot))] },
  });
  const element = usePlot(options, data, JSON.stringify([xLabel, yLabel, across.shape, up.shape]));
  const hovered = points.find(([id]) => id === hoveredId);
  const shown = (value) => (typeof value === "string" ? value : number(value));
  const named = (label, { isLog }) => label + (isLog ? " (log scale)" : "");
  return html`
    <figure class="chart scatter ${hovered ? "pointing" : ""}">
      <figcaption>
        <span>${named(yLabel, up)}</span>
        <strong
          >${hovered && `Job ${hovered[0]}: ${xLabel} ${shown(hovered[1])}, ${yLabel} ${shown(hovered[2])}`}</strong
        >
      </figcaption>
      <div
        ref=${element}
        class="canvas"
        role="img"
        aria-label="Plot of ${yLabel} against ${xLabel}"
        onClick=${() => hovered && onPick(hovered[0])}
      />
      <div class="legend">
        ${points.some(([id]) => id === bestId) && html`<span><i class="best" />Best job</span>`}
        <span class="x-label">${named(xLabel, across)}</span>
      </div>
    </figure>
  `;
}
