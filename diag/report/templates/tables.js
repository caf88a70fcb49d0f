// Sorting, filtering and shortening tables, and the table of contents.
const FIRST_ROWS = 10;

function setUpTable(table) {
  const headers = [...table.tHead.rows[0].cells];
  for (const row of table.tBodies[0].rows) { // on a phone a row is stacked, and each cell carries its column's name
    headers.forEach((header, column) => { row.cells[column].dataset.column = header.textContent; });
  }
  for (const button of table.querySelectorAll("button.whole")) {
    toggleWholeName(button, button.previousElementSibling, button.parentElement.dataset.name);
  }
  if (table.matches(".sortable")) setUpRows(table, headers);
}

function setUpRows(table, headers) {
  const details = table.closest("details"), body = table.tBodies[0];
  const filter = details.querySelector("input[type=search]"), members = details.querySelector("input.members");
  const more = details.appendChild(linkButton("", () => { showsAll = !showsAll; refresh(); }, "more"));
  const nameOf = (row) => (row.cells[0].dataset.name ?? row.cells[0].textContent).toLowerCase();
  let showsAll = false;

  function refresh() {
    const wanted = filter?.value.trim().toLowerCase() ?? "", rows = [...body.rows];
    const listed = rows.filter((row) => wanted || members?.checked || !row.matches(".member"));
    const matching = listed.filter((row) => nameOf(row).includes(wanted));
    const shown = new Set(showsAll ? matching : matching.slice(0, FIRST_ROWS));
    for (const row of rows) row.hidden = !shown.has(row);
    const total = `${listed.length} row${listed.length === 1 ? "" : "s"}`;
    details.querySelector(".rows").textContent = wanted ? `${matching.length} of ${total}` : total;
    more.hidden = matching.length <= FIRST_ROWS;
    more.textContent = showsAll ? `Show only the first ${FIRST_ROWS} rows` : `Show all ${matching.length} rows`;
  }

  function sort(header, column) {
    const isDescending = header.getAttribute("aria-sort") !== "descending";
    const textOf = (cell) => cell.dataset.name ?? cell.textContent;
    const order = (a, b) => "sort" in a.dataset ? a.dataset.sort - b.dataset.sort : textOf(a).localeCompare(textOf(b));
    body.append(...[...body.rows].sort((a, b) => order(a.cells[column], b.cells[column]) * (isDescending ? -1 : 1)));
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    refresh();
  }

  headers.forEach((header, column) => header.querySelector("button")?.addEventListener("click", () => sort(header, column)));
  details.addEventListener("input", refresh);
  refresh();
}

function addContents() {
  const list = make("ul");
  for (const part of document.querySelectorAll("h2, h2 ~ figure.flame, h2 ~ details")) {
    const [target, text] = part.matches("h2") ? [part, part.textContent]
      : part.matches("details") ? [part.firstElementChild, part.firstElementChild.firstChild.textContent.trim()]
      : [part.querySelector(".frames"), "call tree"];
    const link = make("a", { href: `#${part.id}`, textContent: text });
    link.onclick = (event) => {
      event.preventDefault(); // inside TensorBoard, the history belongs to the choice of run
      if (part.matches("details")) part.open = true;
      part.scrollIntoView();
      target.focus({ preventScroll: true });
    };
    if (part.matches("h2")) list.append(make("li", {}, link));
    else list.lastElementChild.append(list.lastElementChild.children.length > 1 ? ", " : ": ", link);
  }
  document.getElementById("contents").append(make("b", { textContent: "Contents" }), list);
}

// Inside TensorBoard there is no file to link to, so the tab is asked for a sweep's cell.
function linkCells() {
  for (const link of parent === window ? [] : document.querySelectorAll("a.cell")) {
    link.onclick = (event) => { event.preventDefault(); parent.postMessage({ cell: link.dataset.cell }, "*"); };
  }
}
