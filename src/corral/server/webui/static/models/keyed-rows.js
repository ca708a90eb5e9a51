// A list whose rows are updated in place, so that their buttons keep the focus and their notices stay.

/**
 * Returns a function that draws `list` from pairs of a subject and its state. `makeRow` is given each new subject,
 * and returns its `element` and a function to `draw` its state. A list without rows is hidden.
 */
export function keyedRows(list, makeRow) {
  let rows = new Map();
  list.hidden = true;
  return (pairs) => {
    const before = rows;
    rows = new Map();
    for (const [subject, state] of pairs) {
      const key = JSON.stringify(subject);
      rows.set(key, before.get(key) ?? makeRow(subject));
      rows.get(key).draw(state);
    }
    for (const [key, { element }] of before) if (!rows.has(key)) element.remove();
    [...rows.values()].forEach(({ element }, index) => {
      if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
    });
    list.hidden = !rows.size;
  };
}
