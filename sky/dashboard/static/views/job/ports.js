// The ports on which a running job listens. Opening one forwards it to this machine.

import { directLink, post, refreshAll, usePolling } from "../../api.js";
import { html } from "../../html.js";
import { Panel, RequestError } from "../../parts/basics.js";
import { withQuery } from "../../router.js";

export function Ports({ path }) {
  const { data, error } = usePolling(`${path}/ports`, () => 5000);
  const close = (port) => post(withQuery(`${path}/ports/close`, { port }), {}).finally(refreshAll);
  const row = ({ port, local_port }) => html`
    <li key=${port}>
      <p class="line">
        <a href=${directLink(`${path}/ports/open`, { port })} target="_blank" rel="noopener noreferrer"
          >Open port ${port}</a
        >
        ${
          local_port &&
          html`<button class="quiet small" aria-label="Close port ${port}" onClick=${() => close(port)}>Close</button>`
        }
      </p>
      <p class="muted">
        ${local_port ? `Forwarded to 127.0.0.1:${local_port}` : "Opening it forwards it to this machine."}
      </p>
    </li>
  `;
  return html`
    <${Panel} title="Ports">
      ${!data && html`<${RequestError} error=${error} />`}
      ${
        data?.length === 0 &&
        html`<p class="panel-text muted">
          The job listens on no port. A notebook or TensorBoard that it starts gets a link here.
        </p>`
      }
      <ul class="rows">
        ${data?.map(row)}
      </ul>
    <//>
  `;
}
