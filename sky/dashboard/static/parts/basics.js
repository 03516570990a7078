// The small parts that several views share: statuses, panels, notices, and empty and loading states.

import { useEffect, useId, useRef, useState } from "preact/hooks";
import { connection } from "../api.js";
import { STATUS_GROUPS, ago, count, dateTime, sentence, statusGroup } from "../format.js";
import { html } from "../html.js";
import { sourceName } from "../router.js";

const TYPING_MS = 200;

export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · sky`;
  }, [title]);
}

export const Status = ({ status, tone = statusGroup(status) }) => html`<span class="status ${tone}">${status}</span>`;
export const Dash = () => html`<span class="faint">–</span>`;

export const When = ({ epoch }) =>
  html`<time datetime=${new Date(epoch * 1000).toISOString()} title=${dateTime(epoch)}>${ago(epoch)}</time>`;

/** Shows one of sky's messages, in which commands stand between backticks. */
export const Message = ({ text }) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const Notice = ({ tone = "warning", title, text }) => html`
  <p class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>
    ${title && html`<strong>${title}</strong>${" "}`}<${Message} text=${text} />
  </p>
`;

/** Shows a failed request, unless the whole server is gone, which the page's frame says once. */
export function RequestError({ error }) {
  return connection.use() === "live" && error ? html`<${Notice} tone="bad" text=${error.message} />` : null;
}

export const SourceProblems = ({ sources }) =>
  sources
    .filter((source) => source.problem)
    .map(
      ({ name, problem }) =>
        html`<${Notice} key=${name} title="${sourceName(name)} may be out of date." text=${problem} />`,
    );

export const Empty = ({ title, level: Heading = "h3", children }) => html`
  <div class="empty">
    <${Heading}>${title}<//>
    <p>${children}</p>
  </div>
`;

export const Loading = ({ what }) => html`<p class="loading" role="status">Loading ${what}…</p>`;

export function Panel({ title, detail, tools, className = "", children }) {
  const id = useId();
  return html`
    <section class="panel ${className}" aria-labelledby=${id}>
      <header>
        <h2 id=${id}>${title}</h2>
        ${detail && html`<span class="muted">${detail}</span>`} ${tools && html`<div class="tools">${tools}</div>`}
      </header>
      ${children}
    </section>
  `;
}

export const Stat = ({ label, value, unit, children }) => html`
  <div class="stat">
    <dt>${label}</dt>
    <dd class="value">${value}${unit && html`<small>${" "}${unit}</small>`}</dd>
    <dd class="muted">${children}</dd>
  </div>
`;

/** A bar of a sweep's jobs by status. The finished ones come first, so that it fills from the left. */
export function Progress({ counts }) {
  const total = Object.values(counts).reduce((sum, each) => sum + each, 0);
  const ended = total - (counts.running ?? 0) - (counts.waiting ?? 0);
  const text = STATUS_GROUPS.filter((group) => counts[group]).map((group) => `${count(counts[group])} ${group}`);
  return html`
    <span
      class="progress"
      role="progressbar"
      aria-label="Jobs that have ended"
      aria-valuenow=${ended}
      aria-valuemax=${total}
      aria-valuetext=${text.join(", ")}
      title=${text.join(", ")}
    >
      ${["succeeded", "failed", "cancelled", "running", "waiting"].map(
        (group) => counts[group] > 0 && html`<span key=${group} class=${group} style=${{ flexGrow: counts[group] }} />`,
      )}
    </span>
  `;
}

export function StatusFilter({ counts, value = "", onChange }) {
  const total = Object.values(counts).reduce((sum, each) => sum + each, 0);
  const choice = (group, label, number) => html`
    <button key=${label} aria-pressed=${value === group} onClick=${() => onChange(group)}>
      ${label} <span class="muted">${count(number)}</span>
    </button>
  `;
  return html`
    <div class="choices" role="group" aria-label="Status">
      ${choice("", "All", total)} ${STATUS_GROUPS.map((group) => choice(group, sentence(group), counts[group] ?? 0))}
    </div>
  `;
}

export function Select({ label, value, options, onChange }) {
  const id = useId();
  return html`
    <span class="field">
      <label for=${id}>${label}</label>
      <select id=${id} value=${value} onChange=${(event) => onChange(event.target.value)}>
        ${options.map(([key, text]) => html`<option key=${key} value=${key}>${text}</option>`)}
      </select>
    </span>
  `;
}

export const ClusterSelect = ({ sources, value = "", onChange }) => html`
  <${Select}
    label="Cluster"
    value=${value}
    onChange=${onChange}
    options=${[["", "All"], ...sources.map(({ name, has_ended }) => [name, sourceName(name) + (has_ended ? " (ended)" : "")])]}
  />
`;

/** A search box that reports its text once the user pauses. */
export function SearchBox({ label, placeholder = label, value = "", onChange }) {
  const [text, setText] = useState(value);
  const timer = useRef(null);
  useEffect(() => {
    if (timer.current === null) setText(value);
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function type(event) {
    const typed = event.target.value;
    setText(typed);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = null;
      onChange(typed);
    }, TYPING_MS);
  }
  return html`<input
    type="search"
    aria-label=${label}
    placeholder=${placeholder}
    maxlength="200"
    value=${text}
    onInput=${type}
  />`;
}
