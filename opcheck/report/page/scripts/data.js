// Unpacks the page's cases when they are first needed. payload.py says how they are packed.
// A "gap" stands among them for `count` cases that did not run, or for what no case judged.

const facts = JSON.parse(document.getElementById("facts").textContent);
const payloads = new Map(selectAll("[data-cases-of]").map((payload) => [payload.dataset.casesOf, payload]));
const decompressed = new Map();
let allCases;

// Decode the gzipped JSON in a <script> element, once.
function decompress(payload, revive = (value) => value) {
  if (!decompressed.has(payload)) {
    const bytes = Uint8Array.from(atob(payload.textContent), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    decompressed.set(payload, new Response(stream).json().then(revive));
  }
  return decompressed.get(payload);
}

// Load the cases of one op, or with no op all of them.
async function loadCases(op) {
  if (!op) return allCases ??= Promise.all([...payloads.keys()].filter(Boolean).map(loadCases)).then((lists) => lists.flat());
  const named = ([column, id, dtype, check, kernel, status, share, group, details]) => (
    { op, column: facts.columns[column], id, dtype, check, kernel, status, share, group: facts.groups[group], ...details }
  );
  return payloads.has(op) ? decompress(payloads.get(op), (rows) => rows.map(named)) : [];
}

function countCases(cases) {
  return cases.reduce((sum, each) => sum + (each.is_gap ? each.count : 1), 0);
}

// As `sort_worst_first` in Python. Gaps follow the failures, so that nothing green comes before them.
function compareWorstFirst(a, b) {
  return getRank(a) - getRank(b) || (b.check === "parity") - (a.check === "parity") || (b.share ?? 0) - (a.share ?? 0);
}

function getRank(result) {
  return result.is_gap ? facts.ranks.fail + 0.5 : facts.ranks[result.status];
}

function getLowestGrade({ grades }) {
  return grades && Object.keys(facts.grades).findLast((grade) => Object.values(grades).includes(grade));
}

function listKnownIssues(result) {
  return result.known?.split(" ") ?? [];
}

// The toggles in a case's id, each as NAME=value.
function listSettings(result) {
  if (!result.id.includes("+")) return [];
  // Unlike decodeURIComponent, this does not throw on a stray percent sign.
  const decode = (word) => (word.includes("%") ? new URLSearchParams(`v=${word}`).get("v") : word);
  return result.settings ??= `,${result.id.split(":").at(-1)}`.split(",+").slice(1).map(decode);
}
