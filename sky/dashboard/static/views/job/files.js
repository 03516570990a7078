// The work folder in which a job ran, with a download for each file and folder.

import { directLink, refreshAll, usePolling } from "../../api.js";
import { bytes, count, naturally } from "../../format.js";
import { html } from "../../html.js";
import { Dash, Loading, Panel, RequestError, Select, When } from "../../parts/basics.js";
import { Table } from "../../parts/table.js";
import { linkWith, setParams, withQuery } from "../../router.js";

const readable = (part) => new URLSearchParams(`name=${part}`).get("name");

export function Files({ path, job, nodes, params }) {
  const ids = Object.keys(nodes);
  const node = params.node ?? ids.find((id) => nodes[id] === job.hosts?.[0]) ?? ids[0];
  const folder = params.folder ?? "";
  // A listing counts as activity and would put off autostop, so it is repeated only while the job runs.
  const query = ids.length ? withQuery(`${path}/files`, { node, path: folder }) : null;
  const { data, error } = usePolling(query, () => (job.status === "RUNNING" ? 8000 : null), { dependencies: [job.status] });
  if (!ids.length) {
    return html`<${Panel} title="Files"
      ><p class="panel-text muted">The cluster's machines are gone or stopped, so their files cannot be read.</p><//
    >`;
  }
  const parts = folder.split("/").filter(Boolean);
  const tools = html`
    ${
      ids.length > 1 &&
      html`<${Select}
        label="Host"
        value=${node}
        options=${Object.entries(nodes)}
        onChange=${(chosen) => setParams({ node: chosen })}
      />`
    }
    <button onClick=${refreshAll} aria-label="Refresh the files">Refresh</button>
  `;
  return html`
    <${Panel} title="Files" tools=${tools} className="files">
      <nav class="crumbs" aria-label="Folder">
        <a href=${linkWith({ folder: "" })}>Work folder</a>
        ${parts.map(
          (part, index) =>
            html`<a href=${linkWith({ folder: parts.slice(0, index + 1).join("/") })}>${readable(part)}</a>`,
        )}
      </nav>
      <${RequestError} error=${error} />
      ${!data && !error && html`<${Loading} what="files" />`}
      ${
        data && !error &&
        html`<${Listing}
          listing=${data}
          job=${job}
          linkTo=${(entry) => directLink(`${path}/files/download`, { node, path: entry.path })}
        />`
      }
    <//>
  `;
}

function Listing({ listing, job, linkTo }) {
  if (!listing.entries.length) return html`<p class="panel-text muted">This folder is empty.</p>`;
  const entries = listing.entries.toSorted((a, b) => b.is_folder - a.is_folder || naturally(a.name, b.name));
  // Other jobs share the work folder, so a file's time is only a hint that this job wrote it.
  const isRecent = ({ modified_at }) => modified_at >= job.started_at && modified_at <= (job.ended_at ?? Infinity);
  return html`
    <${Table} label="Files">
      <thead>
        <tr>
          <th scope="col">Name</th>
          <th scope="col" class="number">Size</th>
          <th scope="col" class="wide">Changed</th>
          <th scope="col"><span class="unseen">Download</span></th>
        </tr>
      </thead>
      <tbody>
        ${entries.map(
          (entry) => html`
            <tr key=${entry.path}>
              <td class="name">
                ${entry.is_folder ? html`<a href=${linkWith({ folder: entry.path })}>
                  ${entry.name}/</a>` : html`<a href=${linkTo(entry)} download>${entry.name}
                </a>`}
                ${isRecent(entry) && html`${" "}<span class="tag">changed during this job</span>`}
              </td>
              <td class="number">${entry.is_folder ? html`<${Dash} />` : bytes(entry.size)}</td>
              <td class="wide"><${When} epoch=${entry.modified_at} /></td>
              <td class="number">
                <a href=${linkTo(entry)} download aria-label="Download ${entry.name}"
                  >Download${entry.is_folder && " .tar"}</a
                >
              </td>
            </tr>
          `,
        )}
      </tbody>
    <//>
    ${
      listing.left_out > 0 &&
      html`<p class="panel-text muted">
        ${count(listing.left_out)} older entries are not listed. <code>sky cp</code> fetches them all.
      </p>`
    }
  `;
}
