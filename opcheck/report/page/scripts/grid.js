// Narrows the grid, and moves in it. Under a search or a filter, a cell stands for its cases that match.

const grid = document.querySelector(".grid");
const gridHeads = selectAll("th[data-dtype]", grid);
const hiddenColumns = document.head.appendChild(element("style"));
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
let gridCells;

function readCell(node) {
  const head = gridHeads[node.cellIndex - 1], query = { ...node.parentNode.dataset, ...head.dataset };
  node.dataset.label = facts.columns.length > 1 ? `${head.textContent} ${query.backend}` : head.textContent;
  const whole = { className: node.className, textContent: node.textContent, title: node.title };
  return { node, head, query, own: query, text: "", whole, look: whole };
}

function describeCell(cases) {
  const { status } = cases.reduce((worst, each) => (getRank(each) < getRank(worst) ? each : worst));
  const shares = cases.filter((each) => each.status === status && each.share !== null).map((each) => each.share);
  const share = shares.length ? shares.reduce((a, b) => Math.max(a, b)) : null;
  const counts = Object.keys(facts.signs).map((label) => [countCases(cases.filter((each) => each.status === label)), label]);
  const unchecked = countCases(cases.filter((each) => facts.sets["not checked"].includes(each.status)));
  return {
    className: toClass(status) + (status === "pass" && 2 * unchecked > cases.length ? " mostly-unchecked" : ""),
    textContent: `${facts.signs[status]} ${formatShare(share)}`,
    title: `matching: ${counts.filter(([count]) => count).map(([count, label]) => `${formatNumber(count)} ${label}`).join(", ") || status}`,
  };
}

function drawCell(cell, match) {
  const look = match && (match.cases ? describeCell(match.cases) : cell.whole);
  if (look === cell.look) return;
  cell.look = look;
  Object.assign(cell.node, look ?? { className: "", textContent: "" });
  if (!look) cell.node.removeAttribute("title");
}

function showColumns(shown) {
  const rules = gridHeads.map((head, index) => {
    const cells = `.grid td:nth-child(${index + 2})`;
    const isFirst = gridHeads.find((other) => shown.has(other) && other.dataset.backend === head.dataset.backend) === head;
    head.hidden = !shown.has(head);
    head.classList.toggle("first", isFirst);
    return head.hidden ? `${cells} { display: none; }` : isFirst ? `${cells} { border-left-width: var(--gutter); }` : "";
  });
  if (hiddenColumns.textContent !== rules.join("")) hiddenColumns.textContent = rules.join("");
  for (const head of selectAll("th[colspan]", grid)) {
    const count = [...shown].filter((other) => other.dataset.backend === head.dataset.backend).length;
    Object.assign(head, { colSpan: count || 1, hidden: !count });
  }
}

async function showGrid(state) {
  gridCells ??= selectAll("td[title]", grid).map(readCell);
  const matches = await matchItems(gridCells, state), shown = gridCells.filter((_, index) => matches[index]);
  gridCells.forEach((cell, index) => drawCell(cell, matches[index]));
  showColumns(new Set(shown.map((cell) => cell.head)));
  const rows = new Set(shown.map((cell) => cell.node.parentNode));
  for (const row of grid.tBodies[0].rows) row.hidden = !rows.has(row);
  grid.parentNode.hidden = !shown.length;
  if (shown.length && !grid.querySelector("td[title][tabindex]")) makeTabStop(shown[0].node);
  return isNarrowed(state) && describeMatches(new Set(shown.map((cell) => cell.query.op)).size, payloads.size, "op");
}

function makeTabStop(cell) {
  for (const other of selectAll("[tabindex]", grid)) if (other !== cell) other.removeAttribute("tabindex");
  cell.tabIndex = 0;
}

function openCell(node) {
  makeTabStop(node);
  node.focus({ preventScroll: true });
  visit(buildListAddress(readAddress(), gridCells.find((cell) => cell.node === node).query));
}

function moveInGrid(event) {
  const cell = event.target, row = cell.parentNode;
  if (!cell.matches("td[title]") || event.altKey || event.metaKey) return;
  if (event.key === "Enter") return openCell(cell);
  if (!Object.hasOwn(STEPS, event.key)) return;
  event.preventDefault();
  const [down, right] = STEPS[event.key];
  for (let step = 1; ; step++) {
    const next = row.parentNode.rows[row.sectionRowIndex + step * down]?.cells[cell.cellIndex + step * right];
    if (!next) return;
    if (next.title) {
      makeTabStop(next);
      return next.focus();
    }
  }
}

grid.addEventListener("click", ({ target }) => target.matches("td[title]") && openCell(target));
grid.addEventListener("keydown", moveInGrid);
