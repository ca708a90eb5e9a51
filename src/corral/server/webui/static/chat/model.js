// The model that a conversation talks to, and what it can take.

import { json } from "../api.js";
import { catalog, generates } from "../catalog.js";
import { getPreference } from "../preferences.js";

// A model that was not trained to stop would otherwise fill its context.
const STORY_MAX_TOKENS = 200;

export const usableModels = () => catalog.models.filter(generates);

/** Returns the conversation's own model, or the likeliest other if the server lacks it, or undefined if it has none. */
export function modelOf(conversation) {
  const models = usableModels();
  const wishes = [conversation.get("model"), getPreference("model"), catalog.default];
  const wished = wishes.map((wish) => models.find(({ name }) => name === wish)).find(Boolean);
  return wished ?? models.find(({ kind }) => kind === "chat") ?? models[0];
}

/** Returns the options that the page sends where neither the user nor the model's own files have set them. */
export function fallbackOptions(conversation) {
  const own = modelOf(conversation)?.defaults ?? {};
  const options = { truncate: true, ...(conversation.kind === "story" && { max_tokens: STORY_MAX_TOKENS }) };
  return Object.fromEntries(Object.entries(options).filter(([name]) => own[name] == null));
}

/** Asks whether a model thinks before it answers. If the server cannot say, it may. */
export async function thinks({ name }) {
  const shown = await json("api/show", { body: { model: name }, quiet: true }).catch(() => null);
  return shown?.capabilities.includes("thinking") ?? true;
}
