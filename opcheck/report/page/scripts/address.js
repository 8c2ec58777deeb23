// The address is the page's whole state, so that every state is a link. Its keys are:
//   view           the tab
//   q              the typed search. It alone stays when the tab changes
//   op, dtype, …   exact filters: the keys of FIELDS in search.js
//   rows           how many cases the list shows
//   open, graph    each opened row, and the setting under which opened blocks are drawn
//   case, on       the case in the dialog, and its backend's label

// These leave the list as it is.
const OVER_THE_LIST = { open: [], graph: "", case: "", on: "" };

function parseQuery(text = "") {
  return Object.fromEntries([...new URLSearchParams(text)].filter(([, value]) => value));
}

function readAddress(address = location.hash) {
  const text = address.slice(1);
  const state = text.includes("=") ? parseQuery(text) : { view: text };
  const view = facts.views.includes(state.view) ? state.view : facts.first_view;
  return { ...state, view, open: new URLSearchParams(text).getAll("open") };
}

// The keys are sorted, so that one state has one address.
function buildAddress({ view, ...others }) {
  const pairs = [["view", view], ...Object.keys(others).sort().flatMap((key) => [others[key]].flat().map((value) => [key, value]))];
  return `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

function getFilters(state) {
  return Object.fromEntries(Object.entries(state).filter(([key]) => Object.hasOwn(FIELDS, key)));
}

function isNarrowed(state) {
  return Boolean(state.q) || Object.keys(getFilters(state)).length > 0;
}

// The address of the cases that `query` selects, among those that the search and the filters leave.
function buildListAddress(state, query) {
  return buildAddress({ view: "cases", q: state.q, ...getFilters(state), ...query });
}
