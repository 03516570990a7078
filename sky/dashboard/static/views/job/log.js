// A job's output: a pane for each rank, a choice of attempt, and a search of the whole log on the cluster.

import { useEffect, useState } from "preact/hooks";
import { request } from "../../api.js";
import { bytes, count, hasEnded } from "../../format.js";
import { html } from "../../html.js";
import { Empty, Notice, Panel, RequestError, SearchBox, Select } from "../../parts/basics.js";
import { linkWith, setParams, withQuery } from "../../router.js";
import { LogPane, highlighted } from "./log-pane.js";

const MOST_PANES = 8;
const MOST_MATCHES = 200;

/** Describes each stream. Its name is ATTEMPT.RANK.log, and attempt 0 is the setup. */
function describe(sizes, hosts) {
  const streams = Object.entries(sizes).map(([name, size]) => {
    const [attempt, rank] = name.split(".").map(Number);
    return { name, size, attempt, rank };
  });
  const last = Math.max(0, ...streams.map(({ attempt }) => attempt));
  return streams.map((stream) => {
    const { attempt, rank } = stream;
    const host = attempt === last && hosts[rank] ? ` on ${hosts[rank]}` : "";
    const label = attempt
      ? `${last > 1 ? `Attempt ${attempt}, rank` : "Rank"} ${rank}${host}`
      : `Setup on node ${rank}`;
    return { ...stream, label, isLast: attempt === last };
  });
}

export function Log({ path, streams: sizes, notes, status, hosts, params }) {
  const streams = describe(sizes, hosts);
  const latest = streams.filter((stream) => stream.isLast);
  const chosen = streams.filter(({ name }) => name === params.stream);
  const scope = chosen.length ? chosen : latest;
  const [atStream, atOffset] = params.at?.split(":") ?? [];
  const opened = scope.filter(({ name }) => name === atStream);
  const shown = scope.length > MOST_PANES && opened.length ? opened : scope.slice(0, MOST_PANES);
  const options = [
    ["", latest.length > 1 ? "All ranks" : "Latest"],
    ...streams.map(({ name, label }) => [name, label]),
  ];
  const tools = html`
    ${
      streams.length > 1 &&
      html`<${Select}
        label="Show"
        value=${chosen[0]?.name ?? ""}
        options=${options}
        onChange=${(stream) => setParams({ stream, at: "" })}
      />`
    }
    ${
      streams.length > 0 &&
      html`<${SearchBox}
        label="Search the log"
        value=${params.find}
        onChange=${(find) => setParams({ find, at: "" })}
      />`
    }
  `;
  return html`
    <${Panel} title="Log" tools=${tools} className="log">
      ${notes.map((note) => html`<${Notice} key=${note} tone="info" text=${note} />`)}
      ${params.find && html`<${Matches} path=${path} streams=${scope} text=${params.find} at=${params.at} />`}
      ${shown.map(
        (stream) =>
          html`<${LogPane}
            key=${stream.name}
            path=${path}
            stream=${stream}
            isOneOfMany=${shown.length > 1}
            openAt=${stream.name === atStream ? Number(atOffset) || 0 : null}
            text=${params.find}
          />`,
      )}
      ${
        scope.length > shown.length &&
        html`<p class="panel-text muted">${count(scope.length - shown.length)} more ranks are in the list above.</p>`
      }
      ${
        !streams.length &&
        html`<${Empty} title="No output"
          >${hasEnded(status) ? "The job printed nothing, or its log was not kept." : "It appears here as soon as the job prints."}<//
        >`
      }
    <//>
  `;
}

/** Searches the streams in turn, a part at a time, and stops once there are enough matches. */
function useSearch(path, streams, text, round) {
  const [state, setState] = useState({ matches: [], left: 1 });
  useEffect(() => {
    const controller = new AbortController();
    (async () => {
      let matches = [];
      let left = streams.reduce((sum, { size }) => sum + size, 0);
      setState({ matches, left });
      for (const stream of streams) {
        for (let start = 0; start !== null && matches.length <= MOST_MATCHES;) {
          const found = await request(withQuery(`${path}/log/search`, { stream: stream.name, text, start }), {
            signal: controller.signal,
          });
          matches = [...matches, ...found.matches.map(([offset, line]) => ({ stream, offset, line }))];
          start = found.resume;
          setState({ matches, left: Math.max(1, left - (start ?? stream.size)) });
        }
        left -= stream.size;
      }
      setState({ matches, left: 0 });
    })().catch((error) => controller.signal.aborted || setState({ matches: [], error }));
    return () => controller.abort();
  }, [path, text, round, streams.map(({ name }) => name).join()]);
  return state;
}

function Matches({ path, streams, text, at }) {
  const [round, setRound] = useState(0);
  const { matches, left, error } = useSearch(path, streams, text, round);
  let summary = `${count(matches.length)} matching ${matches.length === 1 ? "line" : "lines"}`;
  if (left) summary = `Searching, ${bytes(left)} to go…`;
  else if (matches.length > MOST_MATCHES) summary = `The first ${MOST_MATCHES} matching lines`;
  else if (!matches.length) summary = "No line matches";
  if (error) return html`<${RequestError} error=${error} />`;
  return html`
    <div class="matches">
      <p class="line">
        <span role="status">${summary}</span>
        <button class="quiet small" onClick=${() => setRound(round + 1)}>Search again</button>
      </p>
      <ul aria-label="Matching lines">
        ${matches.slice(0, MOST_MATCHES).map(({ stream, offset, line }) => {
          const place = `${stream.name}:${offset}`;
          return html`<li key=${place}>
            <a href=${linkWith({ at: place })} aria-current=${place === at ? "true" : null}>
              ${streams.length > 1 && html`<span class="muted">rank ${stream.rank}</span>${" "}`}${highlighted(line, text)}
            </a>
          </li>`;
        })}
      </ul>
    </div>
  `;
}
