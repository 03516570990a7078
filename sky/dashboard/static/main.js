// The frame of the page: its navigation, the view that the address names, and the state of the connection.

import { render } from "preact";
import { useEffect, useErrorBoundary, useRef } from "preact/hooks";
import { connection } from "./api.js";
import { html } from "./html.js";
import { ActionDialog, Toasts } from "./parts/actions.js";
import { Empty, Notice } from "./parts/basics.js";
import { route } from "./router.js";
import { theme, toggleTheme } from "./theme.js";
import { Job } from "./views/job.js";
import { Jobs } from "./views/jobs.js";
import { Overview } from "./views/overview.js";
import { Sweep } from "./views/sweep.js";
import { Timeline } from "./views/timeline.js";

const SECTIONS = [
  { label: "Overview", link: "#/", paths: [undefined] },
  { label: "Jobs", link: "#/jobs", paths: ["jobs", "sweeps"] },
  { label: "Timeline", link: "#/timeline", paths: ["timeline"] },
];
const LOST = {
  stopped:
    "The dashboard has stopped, so this page is no longer current. " +
    "Run `sky dashboard`, and open the address that it prints.",
  expired: "The dashboard was started again, and has a new token. Open the address that it printed.",
};

function View({ parts, params }) {
  const [error] = useErrorBoundary((thrown) => console.error(thrown));
  const [section, cluster, id] = parts;
  if (error)
    return html`<${Empty} level="h1" title="This view failed">${error.message}. Reload the page to try again.<//>`;
  if (!section) return html`<${Overview} />`;
  if (section === "jobs" && parts.length === 1) return html`<${Jobs} params=${params} />`;
  if (section === "timeline" && parts.length === 1) return html`<${Timeline} params=${params} />`;
  if (section === "jobs" && parts.length === 3) return html`<${Job} cluster=${cluster} id=${id} params=${params} />`;
  if (section === "sweeps" && parts.length === 3)
    return html`<${Sweep} cluster=${cluster} id=${id} params=${params} />`;
  return html`<${Empty} level="h1" title="There is no such page"><a href="#/">Go to the overview</a><//>`;
}

function ThemeButton() {
  const label = `Switch to the ${theme.use() === "dark" ? "light" : "dark"} theme`;
  return html`
    <button class="quiet icon" aria-label=${label} title=${label} onClick=${toggleTheme}>
      <svg viewBox="0 0 16 16" width="16" height="16" aria-hidden="true">
        <circle cx="8" cy="8" r="6.25" fill="none" stroke="currentColor" stroke-width="1.5" />
        <path d="M8 2a6 6 0 0 1 0 12z" fill="currentColor" />
      </svg>
    </button>
  `;
}

function focusSearch(event) {
  const search = document.querySelector("main input[type=search]");
  const isTyping = event.target.closest("input, select, textarea, dialog");
  if (event.key === "/" && search && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
  }
}

function App() {
  const { path, parts, params } = route.use();
  const state = connection.use();
  const main = useRef();
  const shownPath = useRef(path);
  useEffect(() => {
    if (shownPath.current === path) return;
    shownPath.current = path;
    main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [path]);
  return html`
    <button class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
    <header class="top">
      <div class="top-row">
        <span class="brand"><img src="static/icon.svg" alt="" width="22" height="22" />sky</span>
        <nav aria-label="Views">
          ${SECTIONS.map(
            ({ label, link, paths }) =>
              html`<a href=${link} aria-current=${paths.includes(parts[0]) ? "page" : null}>${label}</a>`,
          )}
        </nav>
        <span class="connection ${state}"><span>${state === "live" ? "Live" : "Disconnected"}</span></span>
        <${ThemeButton} />
      </div>
    </header>
    <main ref=${main} tabindex="-1">
      ${state !== "live" && html`<${Notice} tone="bad" text=${LOST[state]} />`}
      <${View} key=${path} parts=${parts} params=${params} />
    </main>
    <${ActionDialog} />
    <${Toasts} />
  `;
}

addEventListener("keydown", focusSearch);
render(html`<${App} />`, document.getElementById("app"));
