// Keeps the tabs, the search, the filters and the opened rows in step with the address.

const form = document.getElementById("filters");
const search = form.elements.q, menus = selectAll("select", form);
const openable = selectAll("details[data-key]");

function showControls(state) {
  const offered = document.getElementById(state.view).dataset.filters.split(" "), filters = getFilters(state);
  for (const section of selectAll("section")) section.hidden = section.id !== state.view;
  for (const tab of selectAll("nav a")) {
    tab.href = buildAddress({ view: tab.dataset.view, q: state.q });
    tab.ariaCurrent = tab.dataset.view === state.view ? "page" : null;
  }
  if (search.value !== (state.q ?? "")) search.value = state.q ?? "";
  for (const menu of menus) {
    const isListed = [...menu.options].some((option) => option.value === filters[menu.name]);
    menu.value = isListed ? filters[menu.name] : "";
    menu.hidden = !(isListed || offered.includes(menu.name));
    menu.classList.toggle("set", isListed);
    if (isListed) delete filters[menu.name];
  }
  // A filter that no menu shows gets a button, so that none applies unseen.
  fill(document.getElementById("pins"), Object.entries(filters).map(renderPin));
  for (const details of openable) details.open = state.open.includes(details.dataset.key);
}

function renderPin([key, value]) {
  const pin = createButton(`${key}: ${value}`, () => change({ [key]: "", rows: "" }).then(focusStatus));
  pin.title = "Remove this filter";
  return pin;
}

form.addEventListener("input", ({ target }) => change({ [target.name]: target.value, rows: "" }, { replaces: target === search }));
form.addEventListener("reset", (event) => {
  event.preventDefault();
  go(buildAddress({ view: readAddress().view }));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  visit(buildListAddress(readAddress()));
});
document.addEventListener("toggle", ({ target }) => {
  if (!openable.includes(target) || target.open === readAddress().open.includes(target.dataset.key)) return;
  change({ open: openable.filter((details) => details.open).map((details) => details.dataset.key) }, { replaces: true });
}, true);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !dialog.open && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
