// The server's models and forms, which Chat and Models share.

import { json } from "./api.js";

export const catalog = Object.assign(new EventTarget(), { models: [], default: null, forms: null });

let lastListing;

/** Fetches the list of models, and sends a `change` event if it differs from the last. `options` are those of `json`. */
export async function refreshCatalog(options) {
  const [listing, forms] = await Promise.all([
    json("corral/catalog", options),
    catalog.forms ?? json("corral/forms", options),
  ]);
  if (JSON.stringify(listing) === lastListing) return;
  lastListing = JSON.stringify(listing);
  Object.assign(catalog, listing, { forms });
  catalog.dispatchEvent(new Event("change"));
}

// A model may have been pulled or removed in a terminal meanwhile. A failure shows when the user next asks for something.
addEventListener("focus", () => refreshCatalog({ quiet: true }).catch(() => {}));

export const modelNamed = (name) => catalog.models.find((model) => model.name === name);

export const generates = (model) => model.kind === "chat" || model.kind === "completion";
