// What a user of the page can do about a refused request. The server's own remedies name flags and options.

import { catalog } from "../catalog.js";
import { modelOf } from "./model.js";

const TOO_LONG = /(?<=maximum context length is (\d+) tokens.*)Shorten it.*/;
const IMAGE_FLAG = /, or raise --image-\w+/;

/**
 * Returns a request's error with the page's remedies. `fields` are the request's options. `essential` names the text
 * that the server never drops, and `hasOlderText` tells whether there is any that it could drop.
 */
export function withRemedies(error, conversation, fields, { essential, hasOlderText }) {
  const options = { ...modelOf(conversation)?.defaults, ...fields };

  function remedies(_, context) {
    const moreRoom =
      Number(context) === options.max_context_length
        ? `raise ${setting("max_context_length")}`
        : "load the model with a longer context under Models";
    if (hasOlderText && !options.truncate) return `Turn on ${setting("truncate")}, or ${moreRoom}.`;
    if (conversation.kind === "story" && options.n_keep) return `Clear ${setting("n_keep")}, or ${moreRoom}.`;
    return `Shorten ${essential}, or ${moreRoom}.`;
  }

  return error.replace(TOO_LONG, remedies).replace(IMAGE_FLAG, "");
}

/** Names the field of an option, and says where it is. */
function setting(name) {
  const { label } = catalog.forms.options
    .flatMap(({ fields }) => fields)
    .find((field) => field.name === name);
  return `“${label}” under Settings`;
}
