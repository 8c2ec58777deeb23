// Shows one case in full: in an opened row, or in the dialog.

const dialog = document.getElementById("case");
const ALONE = "  # for this case alone: ";

function buildCaseLink(result) {
  return buildAddress({ case: result.id, on: facts.columns.length > 1 && result.column.label });
}

function isPlaceInId({ id, column: { label } }) {
  return id.startsWith(label) || label === facts.your_tests;
}

// The cause is the group's, since one case alone says little of it.
function renderCause({ op, group: { key, tier, headline, account } }) {
  const link = element("a", { href: buildAddress({ view: "failures", op, group: key, open: key }) }, headline);
  return [element("h4", {}, tier === "known" ? "Known issue" : "Likely cause"), element("p", { class: "cause" }, link, account.map((text) => `\n${text}`))];
}

function quoteForShell(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

// Only a case with a finding has its command stored. A test's comes with the call that runs the case alone.
function listRerunCommands(result) {
  if (result.rerun) return result.call ? result.rerun.split(ALONE) : [result.rerun];
  if (result.call) {
    const { rerun, takes_where: takesWhere } = result.column.calls.find((call) => call.name === result.call);
    return takesWhere ? [rerun, `where=${JSON.stringify(result.id.split(":").slice(-3).join(":"))}`] : [rerun];
  }
  const seed = result.find_seed === undefined ? [] : ["--seed", String(result.find_seed)];
  return [["opcheck", "repro", result.id, ...result.column.rerun_options, ...seed].map(quoteForShell).join(" ")];
}

function renderCommand(text) {
  return element("div", { class: "command" }, element("pre", {}, text), createCopyButton("Copy", text));
}

function renderFinding({ tensor, symptom, text, picture }) {
  return [
    element("h4", {}, `${tensor}: ${symptom}`),
    element("pre", {}, text),
    picture && element("div", { class: "figures" }, renderErrorMap(picture), renderHistogram(picture)),
  ];
}

function renderPairs(title, pairs) {
  const terms = pairs.map(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]);
  return pairs.length > 0 && [element("h4", {}, title), element("dl", {}, terms)];
}

function listRemarks(result) {
  return [
    !isPlaceInId(result) && `On ${result.column.label}.`,
    result.share !== null && result.share < UNBOUNDED && (result.share > 1
      ? `Its error is ${formatNumber(result.share)} times its budget.` : `It used ${formatShare(result.share)} of its budget.`),
    result.contract && `It ran under ${result.contract}, which gives up ${new Map(facts.losses).get(result.contract)}.`,
    result.find_seed !== undefined && `It is a saved find, with the seed ${result.find_seed}.`,
    result.is_abridged && "To keep the page small, only the worst cases of an op have their maps.",
  ].filter(Boolean);
}

// In an opened row the cause stands above the case already.
function renderCase(result, { withCause = false } = {}) {
  const notes = [result.note, result.explanation].filter(Boolean), [command, alone] = listRerunCommands(result);
  return element("div", { class: "case" },
    element("p", {}, renderChip(result.status), element("span", { class: "id" }, renderId(result.id))),
    element("p", { class: "quiet" }, listRemarks(result).join(" ")),
    withCause && result.group && renderCause(result),
    result.findings?.map(renderFinding),
    notes.length > 0 && element("h4", {}, "Notes"),
    notes.map((note) => element("p", { class: "note" }, note)),
    renderPairs("Grades", Object.entries(result.grades ?? {}).map(([tensor, grade]) => [tensor, `${grade}: ${facts.grades[grade]}`])),
    renderPairs("Observed", Object.entries({ ...result.observed, ...result.counts })),
    element("h4", {}, "To see it again"),
    renderCommand(command),
    alone && [element("p", { class: "quiet" }, `For this case alone, ${result.rerun ? "call" : "add to the call"}:`), renderCommand(alone)],
    element("p", {}, createCopyButton("Copy a link to this case", new URL(buildCaseLink(result), location.href).href)));
}

async function showCase({ case: id, on }) {
  if (!id || (dialog.open && dialog.dataset.shows === `${on} ${id}`)) return;
  const isIt = (each) => each.id === id && !each.is_gap && (!on || each.column.label === on);
  const found = (await loadCases(id.split(":").at(-3))).find(isIt) ?? (await loadCases()).find(isIt);
  fill(dialog.lastElementChild, found ? renderCase(found, { withCause: true }) : element("p", {}, `This report has no case ${id}`));
  dialog.dataset.shows = `${on} ${id}`;
  if (!dialog.open && readAddress().case) dialog.showModal();
}

// Closing undoes the step that opened the dialog, so that Back then leads to the view before.
dialog.addEventListener("close", () => {
  if (dialog.open || !readAddress().case) return;
  if (history.state?.opensCase) history.back();
  else change({ case: "", on: "" }, { replaces: true });
});
dialog.addEventListener("click", ({ target, offsetX: x, offsetY: y }) => {
  const isOutside = x < 0 || y < 0 || x > dialog.offsetWidth || y > dialog.offsetHeight;
  if (target === dialog && isOutside) dialog.close();
});
