// Convert typed text to values and back. Ambiguous text throws a SyntaxError.

const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const COMMA_BETWEEN_DIGITS = /(?:^|[\s,;[])(-?\d+,\d+(?:e[-+]?\d+)?)(?=$|[\s,;\]])/i;

function rejectDecimalComma(text, advice) {
  const [, number] = text.match(COMMA_BETWEEN_DIGITS) ?? [];
  if (number) throw new SyntaxError(`“${number}” is ambiguous. Write decimals with a point (${number.replace(",", ".")})${advice}.`);
}

/** Return a number or a JSON value. Other text is returned as it is, for the service to validate. */
function parseValue(text) {
  if (DECIMAL.test(text)) return Number.isFinite(Number(text)) ? Number(text) : text;
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function parseNumber(text) {
  rejectDecimalComma(text, ", and no thousands separator");
  return parseValue(text);
}

function parseInteger(text) {
  if (/^[-+]?\d+([.,\s_'’]\d+)+$/.test(text)) {
    throw new SyntaxError(`“${text}” is not a plain whole number. Write digits only, such as 1000.`);
  }
  return parseValue(text);
}

/** Split a comma-separated list. An item that contains a comma is in double quotes. */
function splitItems(text) {
  return (text.replace(/^\[(.*)\]$/, "$1").match(/\s*"(?:[^"\\]|\\.)*"\s*|[^,]+/g) ?? [])
    .map((item) => item.trim())
    .map((item) => (item.startsWith('"') ? String(parseValue(item)) : item))
    .filter(Boolean);
}

function parseNumbers(text) {
  if (text.startsWith("{")) return parseValue(text);
  if (!text.startsWith("[")) rejectDecimalComma(text, ", and separate values with a comma and a space");
  return splitItems(text).map(parseValue);
}

const PARSERS = {
  str: (text) => text,
  hub_model: (text) => text,
  json: parseValue,
  int: parseInteger,
  seeds: (text) => (/, |^\[/.test(text) ? parseNumbers(text) : parseInteger(text)),
  strings: splitItems,
  numbers: parseNumbers,
  methods: (text) => splitItems(text).map((item) => (item.includes("{") ? item : { method: item })),
};

/** Parse `text` as a setting of the catalog's `type`. */
export const parseSetting = (text, type) => (PARSERS[type] ?? (text.match(/^[[{]/) ? parseValue : parseNumber))(text);

export function formatSetting(value) {
  if (value === undefined) return "";
  if (!Array.isArray(value)) return typeof value === "string" ? value : (value?.method ?? JSON.stringify(value));
  return value.map((item) => (typeof item === "string" && /[,"[]/.test(item) ? JSON.stringify(item) : formatSetting(item))).join(", ");
}
