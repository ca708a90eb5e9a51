// Requests to the server. Every failure is an `Error` whose message is fit to show.

import { askForKey, currentKey } from "./api-key.js";

const UNREACHABLE = "The server cannot be reached. Check that Corral is still running.";

/** Fetches JSON, by POST if there is a `body`. A `quiet` request never asks for a key: the user did not start it. */
export async function json(path, options) {
  const response = await request(path, options);
  return response.json().catch(unreachable);
}

/** Yields the objects of a streamed response, whether it has server-sent events or lines of JSON. */
export async function* stream(path, { body, signal }) {
  const response = await request(path, { body: { ...body, stream: true }, signal });
  for await (const line of lines(response)) {
    const data = line.replace(/^data: /, "");
    if (!data.startsWith("{")) continue;
    const event = JSON.parse(data);
    if (event.error) throw new Error(messageOf(event));
    yield event;
  }
}

export const isAbortError = (error) => error.name === "AbortError";

async function request(path, { body, signal, quiet } = {}) {
  for (;;) {
    const key = currentKey();
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const method = body ? "POST" : "GET";
    const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal }).catch(
      unreachable,
    );
    if (response.ok) return response;

    const { status } = response;
    const message = messageOf(await response.json().catch(() => null)) ?? `The server answered ${status}.`;
    const needsKey = status === 401 || (status === 403 && (await isNonAdminKey(headers)));
    const hasNewKey = needsKey && (key !== currentKey() || (!quiet && (await askForKey(message))));
    if (!hasNewKey) throw Object.assign(new Error(message), { status });
  }
}

/** Checks whether the key lacks admin rights. A 403 has other causes too, for which no key helps. */
async function isNonAdminKey(headers) {
  const response = await fetch("corral/caller", { headers }).catch(unreachable);
  return response.ok && !(await response.json()).admin;
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

/** Returns an error response's message. OpenAI's errors are objects, and Ollama's are strings. */
function messageOf(body) {
  const message = body?.error?.message ?? body?.error;
  if (typeof message !== "string") return undefined;
  // The page sends the header itself, so its user needs only the key.
  return message.replace(/Send one as `Authorization.*/, "Whoever runs the server can give you one.");
}

function unreachable(error) {
  throw isAbortError(error) ? error : new Error(UNREACHABLE);
}
