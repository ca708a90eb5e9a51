// A conversation's settings: its `system` prompt and its `options`. Each has its own key, so tabs can set two at once.

import { getPreference, setPreference } from "../../preferences.js";

export function settingsOf(conversation) {
  return { system: conversation.get("system") ?? "", options: conversation.under("option/") };
}

/** Returns the changes that give a conversation these settings. */
export function applying({ system, options }) {
  const entries = Object.entries(options).map(([name, value]) => [`option/${name}`, value]);
  return { system, ...Object.fromEntries(entries) };
}

/** Returns the settings that a new conversation of a kind starts with. */
export const startingSettings = (kind) => getPreference(`defaults.${kind}`) ?? sharedSettings(kind);

export const setStartingSettings = (kind, settings) => setPreference(`defaults.${kind}`, settings);

/** Returns the settings that the first format applied to all conversations. A story had no system prompt. */
export function sharedSettings(kind) {
  return {
    system: kind === "chat" ? getPreference("system", "") : "",
    options: getPreference("options", {}),
  };
}
