// A click on a heading sorts by it: figures from the largest, names from A. Another click reverses that.
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const numeric = heading.classList.contains("number");
    const current = heading.getAttribute("aria-sort");
    const descending = current ? current === "ascending" : numeric;
    const names = new Intl.Collator("en", { numeric: true });
    const compare = numeric
      ? (a, b) => Number(a.dataset.value) - Number(b.dataset.value) || 0
      : (a, b) => names.compare(a.textContent, b.textContent);
    const cells = Array.from(body.rows, (row) => row.cells[heading.cellIndex]);
    cells.sort((a, b) => (descending ? compare(b, a) : compare(a, b)));
    for (const cell of cells) body.append(cell.parentNode);
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  });
}
