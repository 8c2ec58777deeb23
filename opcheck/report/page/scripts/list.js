// Lists cases: in the view Cases, and in an opened row.

const ROWS_IN_A_LIST = 200, ROWS_IN_AN_ITEM = 5;
const NOTHING_FOUND = "Nothing here matches the search and the filters.";

function describeBriefly(result) {
  return result.known ?? result.findings?.map((f) => `${f.tensor}: ${f.symptom}`).join(", ") ?? result.note ?? getLowestGrade(result)
    ?? Object.entries(result.observed ?? {}).map((pair) => pair.join(": ")).join("; ");
}

// An id may break after its colons and commas, where it reads best.
function renderId(id) {
  return id.split(/(?<=[:,])/).map((part) => [part, element("wbr")]);
}

function renderCaseRow(result) {
  const name = result.is_gap ? result.id : element("a", { href: buildCaseLink(result), "data-stays": "" }, renderId(result.id));
  const words = describeBriefly(result);
  return element("tr", {},
    element("td", { class: "bare" }, renderChip(result.status)),
    element("td", { class: "id bare" }, name, !isPlaceInId(result) && ` on ${result.column.label}`),
    element("td", { class: "number" }, formatShare(result.share)),
    element("td", { class: "wrap quiet bare" }, words.length > 120 && !result.is_gap ? `${words.slice(0, 120)}…` : words));
}

function renderCaseTable(cases) {
  const head = element("tr", {}, ["status", "case", "budget", "remark"].map((text) => element("th", {}, text)));
  const table = element("table", {}, element("thead", {}, head), element("tbody", {}, cases.map(renderCaseRow)));
  return element("div", { class: "scroll" }, labelCells(table));
}

async function showCases(state) {
  const list = document.getElementById("list"), rows = Math.max(Number(state.rows) || 0, ROWS_IN_A_LIST);
  list.replaceChildren();
  const found = findCases(await loadCases(state.op), Object.entries(getFilters(state)), parseSearch(state.q)).sort(compareWorstFirst);
  if (!found.length) return NOTHING_FOUND;
  const more = createButton("Show more", async () => {
    const place = scrollY;
    await change({ rows: rows + ROWS_IN_A_LIST }, { replaces: true });
    scrollTo(0, place);
    list.querySelector(`tbody tr:nth-child(n+${rows + 1}) a`)?.focus();
  });
  fill(list, renderCaseTable(found.slice(0, rows)), found.length > rows && element("p", {}, more));
  const absent = countCases(found.filter((each) => each.is_gap));
  return `${formatCount(countCases(found), "case")}${absent ? `, of which ${formatNumber(absent)} did not run` : ""}, the worst first`;
}
