// Narrows the views that the templates have laid out, and fills the rows that are opened.
// An item's element gives its `query` in data-cases or else in its first link, and its other filters in data-own.

const ITEM = "[data-cases], [data-own]";
const items = new Map();

// Its cells' texts are kept apart, so that a word is found at the start of one.
function readText(node) {
  return [...node.childNodes].map((child) => child.textContent).join(" ");
}

// The text is read once, before any script adds to it.
function getItem(node) {
  if (!items.has(node)) {
    const { cases, own } = node.dataset, pairs = new URLSearchParams(own);
    const query = cases !== undefined && getFilters(parseQuery(cases || (node.querySelector("a") ?? node).hash));
    const others = Object.fromEntries([...pairs.keys()].map((key) => [key, pairs.getAll(key)]));
    items.set(node, { query, own: { ...query, ...others }, text: readText(node) });
  }
  return items.get(node);
}

async function showRows(state, section) {
  const nodes = selectAll(ITEM, section), matches = await matchItems(nodes.map(getItem), state);
  nodes.forEach((node, index) => {
    const match = getItem(node).match = matches[index];
    node.hidden = !match;
    const link = node.querySelector(".matches");
    if (!link || !match) return;
    link.hidden = !match.cases;
    if (!match.cases) return;
    link.textContent = `${formatNumber(countCases(match.cases))} matching`;
    link.href = buildListAddress(match.state, getItem(node).query);
  });
  section.classList.toggle("searched", Boolean(state.q));
  for (const part of selectAll(".part", section)) part.hidden = isNarrowed(state) && !part.querySelector(`:is(${ITEM}):not([hidden])`);
  selectAll("table", section).forEach(labelCells);
  const outer = nodes.filter((node) => !node.parentNode.closest(ITEM));
  return isNarrowed(state) && describeMatches(outer.filter((node) => !node.hidden).length, outer.length, section.dataset.noun);
}

function describeMatches(count, total, noun) {
  return count ? `${formatNumber(count)} of ${formatCount(total, noun)}` : NOTHING_FOUND;
}

// Show an opened row's most telling case in full, and its worst ones in a list. Only those that match count.
async function showItemCases(slot) {
  const item = getItem(slot.closest(ITEM)), { query, match } = item;
  if (!match || item.shown === match) return;
  item.shown = match;
  const cases = (match.cases ?? findCases(await loadCases(query.op), Object.entries(query), [])).toSorted(compareWorstFirst);
  const count = countCases(cases), words = match.cases ? "matching case" : "case";
  const examples = cases.filter((each) => each.is_example).sort((a, b) => facts.groups.indexOf(a.group) - facts.groups.indexOf(b.group));
  const example = examples[0] ?? cases.find((each) => each.findings);
  fill(slot, example && renderCase(example), (cases.length > 1 || !example) && [
    element("h4", {}, element("a", { href: buildListAddress(match.state ?? {}, query), class: "all" }, `${count > 1 ? "All " : ""}${formatCount(count, words)}`)),
    renderCaseTable(cases.slice(0, ROWS_IN_AN_ITEM)),
  ]);
}

async function showOpened(state, section) {
  for (const slot of selectAll("details[open] > .body > .cases", section)) await showItemCases(slot);
  for (const slot of selectAll("details[open] > .body > .graphs", section)) await showGraphs(slot, state.graph);
}
