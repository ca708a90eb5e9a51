// The server's models and forms, which Chat and Models share.

import { json } from "./api.js";

export const catalog = Object.assign(new EventTarget(), { models: [], default: null, forms: null });

export async function refreshCatalog() {
  const [listing, forms] = await Promise.all([json("corral/catalog"), catalog.forms ?? json("corral/forms")]);
  Object.assign(catalog, listing, { forms });
  catalog.dispatchEvent(new Event("change"));
}

export const modelNamed = (name) => catalog.models.find((model) => model.name === name);

export const generates = (model) => model.kind === "chat" || model.kind === "completion";
