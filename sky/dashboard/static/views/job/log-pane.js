// One stream of a job's output. It holds a window of lines, which follows the end or moves by pages.

import { Component } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { directLink, request } from "../../api.js";
import { bytes } from "../../format.js";
import { html } from "../../html.js";
import { RequestError } from "../../parts/basics.js";
import { route, setParams, withQuery } from "../../router.js";

const MOST_ROWS = 3000; // A pane holds about this many rows of text, so that a log of any size stays quick.
const ROW_LETTERS = 200;
const SKIP_BYTES = 1 << 20; // A pane that has fallen this far behind jumps to the end.
const EDGE_PIXELS = 32;
const RETRY_MS = 3000;

/** Returns the text with each occurrence of `wanted` marked, in any case. */
export function highlighted(text, wanted) {
  if (!wanted) return text;
  const pattern = new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? html`<mark>${part}</mark>` : part));
}

const colour = (value) => (typeof value === "number" ? `var(--terminal-${value})` : value);

function isLight(value) {
  if (typeof value === "number") return true; // The theme's colours are made for text on a dark pane.
  const [red, green, blue] = value.match(/\w\w/g).map((hex) => (parseInt(hex, 16) / 255) ** 2.2);
  return 0.21 * red + 0.72 * green + 0.07 * blue > 0.18;
}

/** Returns the style of coloured text. The text keeps its hue, but is made light or dark enough to be read. */
function readable(color, background) {
  const limited = (lightness) => `oklch(from ${colour(color) ?? "currentcolor"} ${lightness} c h)`;
  if (background === undefined) return { color: typeof color === "string" ? limited("max(l, 0.65)") : colour(color) };
  if (background === 0) return { color: limited("max(l, 0.65)"), background: "black" };
  return { color: limited(isLight(background) ? "min(l, 0.2)" : "max(l, 0.92)"), background: colour(background) };
}

class Line extends Component {
  shouldComponentUpdate({ line, text, isTarget }) {
    return line !== this.props.line || text !== this.props.text || isTarget !== this.props.isTarget;
  }

  render({ line, text, isTarget }) {
    const span = ({ text: content, color, background, styles = [] }) =>
      color === undefined && background === undefined && !styles.length
        ? highlighted(content, text)
        : html`<span class=${styles.join(" ")} style=${readable(color, background)}
            >${highlighted(content, text)}</span
          >`;
    return html`<div class=${isTarget ? "log-line target" : "log-line"} data-offset=${line.offset}>
      ${line.spans.map(span)}
    </div>`;
  }
}

const rowsIn = (line) => 1 + Math.floor(line.spans.reduce((sum, span) => sum + span.text.length, 0) / ROW_LETTERS);
const rowsOf = (lines) => lines.reduce((sum, line) => sum + rowsIn(line), 0);

/** Returns how many of the first lines fit in this many rows. */
function countThatFit(lines, rows) {
  const over = lines.findIndex((line) => (rows -= rowsIn(line)) < 0);
  return over < 0 ? lines.length : over;
}

// A window has the fields of a page from the server: `start`, `end`, `lines`, `settled` and `resume`.

function withLater(shown, page) {
  const kept = shown.lines.slice(0, shown.settled);
  const dropped = Math.max(0, kept.length - countThatFit(kept.toReversed(), MOST_ROWS - rowsOf(page.lines)));
  const lines = [...kept.slice(dropped), ...page.lines];
  return {
    ...page,
    lines,
    start: dropped ? lines[0].offset : shown.start,
    settled: kept.length - dropped + page.settled,
  };
}

function withEarlier(shown, page) {
  const lines = [...page.lines, ...shown.lines];
  const settled = page.lines.length + shown.settled;
  const fitting = page.lines.length + Math.max(1, countThatFit(shown.lines, MOST_ROWS - rowsOf(page.lines)));
  if (settled <= fitting) return { ...shown, lines, settled, start: page.start };
  const end = lines[fitting].offset;
  return { lines: lines.slice(0, fitting), settled: fitting, start: page.start, end, resume: end };
}

function hasSelectionIn(element) {
  const selection = getSelection();
  return !selection.isCollapsed && element.contains(selection.anchorNode);
}

export function LogPane({ path, stream, isOneOfMany, openAt, text }) {
  const [shown, setShown] = useState(null);
  const [error, setError] = useState(null);
  const [isFollowing, setFollowing] = useState(openAt === null);
  const [wakings, setWakings] = useState(0);
  const scroller = useRef();
  const loading = useRef(null); // This aborts the request that is under way.
  const afterDrawing = useRef(null); // This sets the scroll position once the new lines are in the page.
  const stillFollows = useRef(); // The reader may scroll up while a request is under way.
  stillFollows.current = isFollowing;
  const wake = () => setWakings((number) => number + 1);
  const page = (query, signal) => request(withQuery(`${path}/log`, { stream: stream.name, ...query }), { signal });

  async function load(makeWindow, scroll) {
    loading.current?.abort();
    const controller = (loading.current = new AbortController());
    try {
      const next = await makeWindow(controller.signal);
      if (controller.signal.aborted) return;
      afterDrawing.current = scroll();
      setError(null);
      setShown(next);
    } catch (failure) {
      if (controller.signal.aborted) return;
      setError(failure);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      wake();
    }
    if (loading.current === controller) loading.current = null;
  }

  const toBottom = () => () => (scroller.current.scrollTop = scroller.current.scrollHeight);
  const toTarget = () => () => {
    const target = scroller.current.querySelector(".target");
    scroller.current.scrollTop = target ? target.offsetTop - scroller.current.clientHeight / 3 : 0;
  };
  /** Keeps the first visible line where it is, while lines are added or dropped around it. */
  function inPlace() {
    const { scrollTop, children } = scroller.current;
    const anchor = [...children].find(
      (child) => child.dataset.offset && child.offsetTop + child.offsetHeight > scrollTop,
    );
    const distance = anchor && anchor.offsetTop - scrollTop;
    return () => anchor?.isConnected && (scroller.current.scrollTop = anchor.offsetTop - distance);
  }

  const loadEnd = () => load((signal) => page({ end: stream.size }, signal), toBottom);
  const loadEarlier = () =>
    load(async (signal) => withEarlier(shown, await page({ end: shown.start }, signal)), inPlace);
  const loadLater = (scroll) =>
    load(async (signal) => withLater(shown, await page({ start: shown.resume }, signal)), scroll);
  const loadAround = (offset) =>
    load(async (signal) => {
      const after = await page({ start: offset }, signal);
      return offset ? withEarlier(after, await page({ end: offset }, signal)) : after;
    }, toTarget);

  useEffect(() => {
    if (openAt === null) return;
    setFollowing(false);
    loadAround(openAt);
  }, [openAt]);

  useEffect(() => {
    if (loading.current) return;
    if (!shown) return void (openAt === null ? loadEnd() : loadAround(openAt));
    if (shown.end >= stream.size) return;
    const isNear = stream.size - shown.end < SKIP_BYTES;
    const isHeld = !isFollowing || hasSelectionIn(scroller.current);
    // A reader who has scrolled up or selected text gets new lines below, for as long as none must be dropped for them.
    if (isHeld) return void (isNear && rowsOf(shown.lines) < MOST_ROWS / 2 && loadLater(inPlace));
    if (isNear) loadLater(() => (stillFollows.current && !hasSelectionIn(scroller.current) ? toBottom() : inPlace()));
    else loadEnd();
  }, [stream.size, shown, isFollowing, wakings]);

  useEffect(() => {
    const onSelection = () => getSelection().isCollapsed && wake();
    document.addEventListener("selectionchange", onSelection);
    return () => {
      document.removeEventListener("selectionchange", onSelection);
      loading.current?.abort();
    };
  }, []);

  useLayoutEffect(() => {
    afterDrawing.current?.();
    afterDrawing.current = null;
  }, [shown]);

  function isAtBottom() {
    const { scrollTop, scrollHeight, clientHeight } = scroller.current;
    return scrollHeight - scrollTop - clientHeight < EDGE_PIXELS;
  }

  function onScroll() {
    if (!shown) return;
    if (!isAtBottom()) setFollowing(false);
    else if (shown.end >= stream.size && openAt === null) setFollowing(true);
    if (loading.current) return;
    if (scroller.current.scrollTop < EDGE_PIXELS && shown.start > 0 && !isAtBottom()) loadEarlier();
    else if (isAtBottom() && !isFollowing && shown.end < stream.size) loadLater(inPlace);
  }

  function follow(isOn) {
    setFollowing(isOn);
    if (!isOn) return;
    if (route.get().params.at && openAt !== null) setParams({ at: "" });
    getSelection().removeAllRanges();
    loadEnd();
  }

  function goToStart() {
    setFollowing(false);
    loadAround(0);
  }

  const target = openAt === null ? null : shown?.lines.find((line) => line.offset === openAt);
  return html`
    <div class="pane ${isOneOfMany ? "one-of-many" : ""}">
      <div class="pane-bar">
        <strong>${stream.label}</strong>
        <span class="muted">${bytes(stream.size)}</span>
        <div class="tools">
          <label class="field"
            ><input
              type="checkbox"
              checked=${isFollowing}
              onChange=${(event) => follow(event.target.checked)}
            />Follow</label
          >
          <button class="quiet small" onClick=${goToStart}>Go to start</button>
          <a
            href=${directLink(`${path}/log/download`, { stream: stream.name })}
            download
            aria-label="Download the log of ${stream.label}"
            >Download</a
          >
        </div>
      </div>
      <${RequestError} error=${error} />
      <div
        ref=${scroller}
        class="terminal"
        role="log"
        aria-live="off"
        aria-label="Output of ${stream.label}"
        tabindex="0"
        onScroll=${onScroll}
      >
        ${
          shown?.start > 0 &&
          html`<button class="more" onClick=${loadEarlier}>Show earlier lines (${bytes(shown.start)})</button>`
        }
        ${shown?.lines.map(
          (line) => html`<${Line} key=${line.offset} line=${line} text=${text} isTarget=${line === target} />`,
        )}
        ${
          shown &&
          !isFollowing &&
          shown.end < stream.size &&
          html`<button class="more" onClick=${() => loadLater(inPlace)}>
            Show later lines (${bytes(stream.size - shown.end)})
          </button>`
        }
        ${shown && !stream.size && html`<div class="log-line dim">No output.</div>`}
      </div>
    </div>
  `;
}
