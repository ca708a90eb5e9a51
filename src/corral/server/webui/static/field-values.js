// Converts between a field's text and its value. Text that could mean two things is a mistake, and never a guess.

const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const LOOKS_LIKE_JSON = /^\s*["[{]|["']\s*\]\s*$/;
const LIST_EXAMPLES = { string: '["User:", "\\n"]', object: '[{"id": 0}]' };

class Mistake extends Error {}

export function formatValue(value) {
  if (value == null) return "";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/** Reads the text of a declared field. The result has its `value`, which is undefined if it is empty, or a `mistake`. */
export function readField(declared, text) {
  try {
    return { value: text === "" ? undefined : parse(declared, text) };
  } catch (error) {
    if (error instanceof Mistake) return { mistake: error.message };
    throw error;
  }
}

function parse(declared, text) {
  switch (declared.type) {
    case "boolean":
      return text === "true";
    case "integer":
    case "number":
      return text.trim() ? inRange(parseNumber(text.trim(), declared.type), declared) : undefined;
    case "array":
      return parseList(text, declared.items);
    case "object":
      return parseObject(text);
    default:
      return text;
  }
}

function parseNumber(text, type) {
  const number = DECIMAL.test(text) ? Number(text) : NaN;
  if (type === "number") {
    if (!Number.isFinite(number)) throw new Mistake(`“${text}” is not a number. Write one like 2 or 0.5.`);
  } else if (!Number.isInteger(number) || text.includes(".")) {
    // Many people write a thousand as 1.000.
    throw new Mistake(`“${text}” is not a whole number. Write one with digits alone, like 1024.`);
  } else if (!Number.isSafeInteger(number)) {
    throw new Mistake("This number has too many digits for a browser to send exactly.");
  }
  return number;
}

function inRange(number, { min, max, sentinels }) {
  if (min != null && number < min && !sentinels.includes(number)) throw new Mistake(`Give ${min} or more.`);
  if (max != null && number > max) throw new Mistake(`Give ${max} or less.`);
  return number;
}

/** Parses a list: JSON, or else texts on a line each, or numbers with commas or spaces between them. */
function parseList(text, items) {
  const example = LIST_EXAMPLES[items] ?? "[1, 2]";
  if (items === "object" || LOOKS_LIKE_JSON.test(text)) {
    const list = parseJson(text);
    if (Array.isArray(list)) return list;
    throw new Mistake(`This is not a complete list. Write one like \`${example}\`.`);
  }
  if (items === "string") {
    if (text.trim() && !text.includes("\\n")) return text.split("\n").filter(Boolean);
    throw new Mistake(`Write line breaks, spaces and backslashes in a list, like \`${example}\`.`);
  }
  if (items === "number" && /\b0,\d/.test(text)) {
    throw new Mistake("Write a fraction with a point, like 0.5, and put a space between two numbers.");
  }
  return text.match(/[^\s,]+/g)?.map((word) => parseNumber(word, items));
}

/** Parses an object. Some fields take a list of pairs in its place, which is for the server to judge. */
function parseObject(text) {
  const object = parseJson(text);
  if (object && typeof object === "object") return object;
  throw new Mistake('This is not complete JSON. Write it like `{"name": 1}`.');
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
