// Sortable tables. A study's text only ever goes into textContent.

const PAGE_ROWS = 25;
const collator = new Intl.Collator("en", { numeric: true });

// Blanks come last in either direction, and numbers before words.
function compare(a, b, direction) {
  const blank = (value) => value === null || value === "";
  if (blank(a) || blank(b)) return blank(a) - blank(b);
  const words = (typeof a !== "number") - (typeof b !== "number");
  return direction * (words || (typeof a === "number" ? a - b : collator.compare(a, b)));
}

// Makes each heading a button, so that the keyboard reaches it. Returns the buttons.
function sortable(table, sort) {
  const headings = [...table.tHead.rows[0].cells];
  return headings.map((heading, column) => {
    const button = Object.assign(document.createElement("button"), {
      type: "button",
      textContent: heading.textContent,
    });
    heading.replaceChildren(button);
    heading.scope = "col";
    heading.addEventListener("click", () => {
      const ascending = heading.getAttribute("aria-sort") !== "ascending";
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      sort(column, ascending ? 1 : -1);
    });
    return button;
  });
}

function comparisonTable(table) {
  const [body] = table.tBodies;
  const rows = [...body.rows];
  const value = (cell) =>
    "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent.trim();
  sortable(table, (column, direction) => {
    body.append(
      ...[...rows].sort((a, b) =>
        compare(value(a.cells[column]), value(b.cells[column]), direction),
      ),
    );
  });
}

// Only a page of rows is ever in the document, so thousands of trials sort at once.
function trialsTable(section, data) {
  const [table, filter, status] = ["table", "input", "[role=status]"].map((name) =>
    section.querySelector(name),
  );
  const [previous, next] = section.querySelectorAll("[data-turn]");
  const all = data.compiled.map((_, index) => index);
  const columns = [
    { label: "#", kind: "count", values: all.map((index) => index + 1) },
    ...data.columns,
  ];
  const header = table.createTHead().insertRow();
  const body = table.createTBody();
  let [sorted, shown, start] = [all, all, 0];

  function fill(cell, { kind, key, values }, index) {
    const value = values[index];
    const estimate = kind === "resource" && !data.compiled[index];
    cell.className = estimate ? "estimate" : kind;
    if (value === null && kind !== "knob") return;
    const text = kind === "figure" || kind === "predicted" ? figure(value) : String(value);
    const won = key === "status" && index === data.winner;
    cell.textContent = `${estimate || kind === "predicted" ? "~" : ""}${text}${won ? ", winner" : ""}`;
  }

  function show(from) {
    start = from;
    body.replaceChildren();
    for (const index of shown.slice(start, start + PAGE_ROWS)) {
      const row = body.insertRow();
      row.classList.toggle("won", index === data.winner);
      for (const column of columns) fill(row.insertCell(), column, index);
    }
    const end = start + body.rows.length;
    status.textContent = end
      ? `${start + 1} to ${end} of ${shown.length.toLocaleString("en")}`
      : "No trial matches";
    previous.disabled = start === 0;
    next.disabled = end === shown.length;
  }

  // KNOB=VALUE must match whole; any other word is looked for in the status, limiters and reason.
  function matcher(word) {
    const knob = columns.find(
      (c) => c.kind === "knob" && word.startsWith(`${c.label.toLowerCase()}=`),
    );
    if (knob) return (index) => `${knob.label}=${knob.values[index]}`.toLowerCase() === word;
    const texts = columns.filter((c) => c.kind === "text" || c.kind === "reason");
    return (index) => texts.some((c) => c.values[index]?.toLowerCase().includes(word));
  }

  function select() {
    const tests = filter.value
      .toLowerCase()
      .split(/[\s,]+/)
      .filter(Boolean)
      .map(matcher);
    shown = sorted.filter((index) => tests.every((test) => test(index)));
    show(0);
  }

  for (const { label, kind } of columns) {
    const className = kind === "predicted" ? "" : kind;
    header.append(
      Object.assign(document.createElement("th"), { textContent: clip(label, 60), className }),
    );
  }
  const buttons = sortable(table, (column, direction) => {
    const { values } = columns[column];
    sorted = [...all].sort((a, b) => compare(values[a], values[b], direction));
    select();
  });
  filter.addEventListener("input", select);
  for (const button of [previous, next]) {
    button.addEventListener("click", () => show(start + PAGE_ROWS * Number(button.dataset.turn)));
  }
  buttons[columns.findIndex((column) => column.key === "time")].click();
}
