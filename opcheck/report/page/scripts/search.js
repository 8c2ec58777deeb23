// Decides what the filters and the search leave. Every view asks here, so all find the same cases.

// By filter, a case's value or values. A filter wants one of them exactly.
const FIELDS = {
  op: (c) => c.op,
  id: (c) => c.id,
  backend: (c) => c.column.label,
  kernel: (c) => c.kernel,
  call: (c) => c.call,
  dtype: (c) => c.dtype,
  check: (c) => c.check,
  status: (c) => c.status,
  grade: getLowestGrade,
  known: listKnownIssues,
  occurs: (c) => c.known && "yes",
  setting: listSettings,
  group: (c) => c.group?.key,
  tier: (c) => c.group?.tier,
  change: (c) => c.change,
  contract: (c) => c.contract,
  explained: (c) => c.explained,
};
const indexes = new WeakMap();

function isWanted(key, own, wanted) {
  if (Array.isArray(own)) return own.some((value) => isWanted(key, value, wanted));
  return key === "status" && Object.hasOwn(facts.sets, wanted) ? facts.sets[wanted].includes(own) : own === wanted;
}

// Nobody knows the checks of the cases that did not run.
function passesFilter(result, [key, wanted]) {
  return (result.is_gap && key === "check") || isWanted(key, FIELDS[key](result), wanted);
}

// A word may occur anywhere, but float16 is not bfloat16, rows=5 not rows=57 and n=8 not len=8.
// Messages name other dtypes and hold ops' names by chance, as in "normalised". So beyond a case's id,
// a dtype is not looked for, and a part of an op's name only as a whole word.
function parseWord(typed) {
  const word = Object.hasOwn(facts.dtypes, typed) ? facts.dtypes[typed] : typed, text = word.replace(/\W/g, "\\$&");
  const isDtype = Object.values(facts.dtypes).includes(word);
  const before = isDtype || /^(\w+=|\d)/.test(word) ? "(?<![a-z0-9])" : "";
  const after = isDtype || /(^|=)[\d.x]*\d$/.test(word) ? "(?![0-9])" : "";
  const pattern = new RegExp(before + text + after, "i");
  const isOfOp = [...payloads.keys()].some((op) => op.split("_").includes(word));
  return { pattern, inMessages: !isDtype && (isOfOp ? new RegExp(`\\b${text}\\b`, "i") : pattern) };
}

function parseSearch(text = "") {
  return text.toLowerCase().split(/\s+/).filter(Boolean).map(parseWord);
}

function hasWords(result, words) {
  return words.every(({ pattern, inMessages }) => pattern.test(result.id) || (inMessages && inMessages.test(getSearchText(result))));
}

function getSearchText(result) {
  return result.text ??= [
    result.column.label, result.status, getLowestGrade(result), result.note, result.contract, result.explanation,
    listSettings(result), result.group?.headline,
    result.findings?.map(({ tensor, symptom, text }) => `${tensor} ${symptom} ${text}`),
    result.observed && Object.entries(result.observed).flat(),
  ].flat().join(" ");
}

// Return the cases that have one value of a field. A view asks this for each of its rows.
function lookUp(cases, [key, wanted]) {
  if (key === "status" || key === "check") return cases;
  const own = indexes.get(cases) ?? indexes.set(cases, {}).get(cases);
  if (!own[key]) {
    own[key] = new Map();
    for (const result of cases) {
      for (const value of [FIELDS[key](result)].flat()) own[key].get(value)?.push(result) ?? own[key].set(value, [result]);
    }
  }
  return own[key].get(wanted) ?? [];
}

// filters: pairs of a key and a value. The first should be the one that leaves the fewest.
function findCases(cases, filters, words) {
  return (filters.length ? lookUp(cases, filters[0]) : cases).filter((result) => (
    filters.every((filter) => passesFilter(result, filter)) && hasWords(result, words)
  ));
}

// An item is what a view lists: a cell, a row or a group. It has
//   query  the filters that select its cases, if it has any
//   own    the filters that it answers by itself, those of `query` among them
//   text   what it shows
// It matches if one of its cases does. Failing that, the words may be in its text.
// For each item, return null if it does not match, {} if all of it does, and else its `cases` that
// do and the part of the `state` that picks those. Cases are unpacked only if that needs them.
async function matchItems(items, state) {
  const filters = Object.entries(getFilters(state)), words = parseSearch(state.q);
  const listOthers = ({ own }) => filters.filter(([key]) => !Object.hasOwn(own, key));
  const cases = items.some((item) => item.query && (words.length || listOthers(item).length)) && await loadCases(state.op);
  return items.map((item) => {
    if (filters.some(([key, wanted]) => Object.hasOwn(item.own, key) && !isWanted(key, item.own[key], wanted))) return null;
    const others = listOthers(item);
    if (!others.length && !words.length) return {};
    const find = (some) => (item.query ? findCases(cases, [...Object.entries(item.query), ...others], some) : []);
    const narrowing = Object.fromEntries(others), found = find(words);
    if (found.length) return { cases: found, state: { ...narrowing, q: state.q } };
    if (!words.length || !words.every(({ pattern, inMessages }) => (inMessages || pattern).test(item.text))) return null;
    if (!others.length) return {};
    const unsearched = find([]);
    return unsearched.length ? { cases: unsearched, state: narrowing } : null;
  });
}
