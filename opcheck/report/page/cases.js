// One case in full, and lists of cases.

const PAGE_LENGTH = 200;

function linkTo(found) {
  return addressWith({ case: found.id, on: facts.columns.length > 1 ? found.column.label : "" });
}

function copyButton(text, wanted) {
  return button(text, async (node) => {
    try {
      await navigator.clipboard.writeText(wanted());
      node.textContent = "Copied";
    } catch {
      // Browsers allow it only in files and over HTTPS.
      prompt("Copy it from here:", wanted());
    }
    setTimeout(() => { node.textContent = text; }, 1500);
  });
}

// Enough elements must be right, and enough wrong, for that to mean something.
function isLocal({ text, picture }) {
  const [within, over] = picture ? totalsOf(picture) : [0, 0];
  return within >= 32 && over >= 4 && text.includes(" wrong, all in ");
}

function causesOf(found) {
  const reasons = (found.known ?? "").split(" ").filter(Boolean).map((name) => {
    const reason = found.column.known.find(([other]) => other === name)?.[1] ?? "";
    return `Known issue ${name}: ${reason}`;
  });
  const local = found.findings?.find(isLocal);
  const place = local && `The errors keep to one part of ${local.tensor}, as with a wrong tail, edge or size threshold.`;
  const causes = [...reasons, !found.known && place, found.note].filter(Boolean);
  const kind = found.status === "imprecise" ? found.status : found.findings?.[0].symptom;
  return causes.length ? causes : Object.hasOwn(facts.causes, kind) ? [facts.causes[kind]] : [];
}

function findingCard({ tensor, symptom, text, picture }) {
  return [
    element("h4", {}, `${tensor}: ${symptom}`),
    element("pre", {}, text),
    picture && element("div", { class: "figures" }, errorMap(picture), histogram(picture)),
  ];
}

function caseCard(found) {
  const causes = causesOf(found);
  const seen = Object.entries({ ...found.observed, ...found.counts });
  const remarks = [
    `On ${found.column.label}.`,
    found.share !== null && found.share < UNBOUNDED && (found.share > 1
      ? `Its error is ${number(found.share)} times its budget.` : `It used ${shareText(found.share)} of its budget.`),
    found.find_seed !== undefined && `It is a saved find, with the seed ${found.find_seed}.`,
    found.is_abridged && "To keep the page small, only the worst cases of an op have their maps.",
  ];
  return element("div", { class: "case" },
    element("p", {}, chip(found.status), element("span", { class: "id" }, found.id)),
    element("p", { class: "quiet" }, remarks.filter(Boolean).join(" ")),
    causes.length > 0 && element("h4", {}, found.findings ? "Likely cause" : "Why"),
    causes.map((cause) => element("p", { class: "cause" }, cause)),
    (found.findings ?? []).flatMap(findingCard),
    seen.length > 0 && element("h4", {}, "Observed"),
    element("dl", {}, seen.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, value)])),
    found.rerun && element("h4", {}, "To see it again"),
    found.rerun && element("div", { class: "command" }, element("pre", {}, found.rerun), copyButton("Copy", () => found.rerun)),
    element("p", {}, copyButton("Copy a link to this case", () => new URL(linkTo(found), location.href).href)));
}

function caseRow(found) {
  const words = found.known ?? found.findings?.map((f) => `${f.tensor}: ${f.symptom}`).join(", ") ?? found.note
    ?? Object.entries(found.observed ?? {}).map((pair) => pair.join(": ")).join("; ");
  const place = found.id.startsWith(found.column.label) ? "" : ` on ${found.column.label}`;
  return element("tr", {},
    element("td", {}, chip(found.status)),
    element("td", { class: "id" }, element("a", { href: linkTo(found) }, found.id), place),
    element("td", { class: "number" }, shareText(found.share)),
    element("td", { class: "wrap quiet" }, words.slice(0, 120)));
}

function caseTable(cases, length = PAGE_LENGTH) {
  const body = element("tbody");
  const more = button("Show more", () => extend(PAGE_LENGTH));
  function extend(count) {
    body.append(...cases.slice(body.rows.length, body.rows.length + count).map(caseRow));
    more.hidden = body.rows.length === cases.length;
  }
  extend(length);
  const head = element("tr", {}, ["status", "case", "budget", "remark"].map((text) => element("th", {}, text)));
  const table = element("table", {}, element("thead", {}, head), body);
  return [element("div", { class: "scroll" }, table), element("p", {}, more)];
}

function textOf(found) {
  const findings = (found.findings ?? []).map((f) => `${f.tensor} ${f.symptom} ${f.text}`);
  return found.text ??= [found.id, found.known, found.note, ...findings].join(" ").toLowerCase();
}

function isWanted(found, wanted) {
  return ["dtype", "check", "kernel"].every((key) => !wanted[key] || found[key] === wanted[key])
    && (!wanted.backend || found.column.label === wanted.backend)
    && (!wanted.status || hasStatus([found.status], wanted.status))
    && wanted.words.every((word) => textOf(found).includes(word));
}

function hasStatus(statuses, wanted) {
  return (Object.hasOwn(facts.sets, wanted) ? facts.sets[wanted] : [wanted]).some((s) => statuses.includes(s));
}
