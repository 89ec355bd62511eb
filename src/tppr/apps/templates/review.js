// The images in the orders that bring mistakes to the top.
function reviewing(store, more) {
  const MOST_IN_A_GRID = 10;
  const pictures = gallery(store, more), nav = h("div.row.chips"), confusions = h("div"), heading = h("h2", { tabIndex: -1 });
  const resort = button("Sort again", () => open(current), "quiet", { hidden: true });
  let current = null, sortedOn = "";

  const judged = () => store.images.filter((image) => image.predicted);
  const ordered = (key, sign) => judged().filter((image) => image[key] !== null).sort((a, b) => sign * (a[key] - b[key]));
  const some = (list, test) => list.filter(test).length.toLocaleString("en");
  const VIEWS = {
    wrong: ["Likely wrong labels", () => ordered("doubt", -1), (list) => `The model disputes the first ${some(list, (image) => image.doubt > 0)} of these labels`],
    defects: ["Highest defect scores", () => ordered("defect", -1), (list) => `The model rejects the first ${some(list, (image) => image.defect >= store.model.rejectsFrom)}`],
    unsure: ["Least sure", () => ordered("score", 1), () => "The lowest scores first"],
    unfamiliar: ["Unfamiliar", () => ordered("familiarity", 1), (list) => `The first ${some(list, (image) => image.familiarity < store.model.knownFrom)} are unlike all that the model was taught`],
    unlabelled: ["No label yet", () => store.images.filter((image) => !image.label), (list) => `${countOf(list.length, "image")} without a label`],
    confusions: ["Confusions", () => judged().filter((image) => image.label), () => "Choose a number to see its images"],
    changed: ["Corrected", () => store.images.filter((image) => image.edit), (list) => `${countOf(list.length, "correction")}`],
    all: ["All", () => store.images, (list) => countOf(list.length, "image")],
  };

  function matrix(images) {
    const rows = [...grouped(images, (image) => wording(image.label.toSorted()))].sort(([a], [b]) => a.localeCompare(b))
      .map(([label, its]) => [label, grouped(its, (image) => wording(image.predicted.toSorted())), its.length]);
    const cell = (label, answer, list, text = "") => {
      const title = `${label}, taken for ${answer}: ${list.length}`;
      const onclick = () => { fill(heading, title); pictures.show(list); heading.focus(); };
      return button(`${text}${list.length}`, onclick, label === answer ? "right" : "wrong", { title, ariaLabel: title });
    };
    const names = [...new Set(rows.flatMap(([label, answers]) => [label, ...answers.keys()]))].sort((a, b) => a.localeCompare(b));
    if (names.length <= MOST_IN_A_GRID) {
      return table(["Label ↓, model →", ...names], rows.map(([label, answers]) => [label, ...names.map((name) => answers.has(name) && cell(label, name, answers.get(name)))]));
    }
    // Nearly all of so many cells would be empty, so each class lists its own, the worst class first.
    const share = ([label, answers, count]) => (answers.get(label)?.length ?? 0) / count;
    return table(["Label", "Right", "Taken for"], rows.sort((a, b) => share(a) - share(b)).map(([label, answers]) => [
      label,
      answers.has(label) && cell(label, label, answers.get(label)),
      h("div.row", {}, [...answers].filter(([name]) => name !== label).sort((a, b) => b[1].length - a[1].length).map(([name, list]) => cell(label, name, list, `${name}: `))),
    ]));
  }

  const standing = () => `${store.images.length} ${judged().reduce((sum, image) => sum + image.score, 0)}`;
  const hasAny = (view) => VIEWS[view][1]().length > 0;

  function open(view) {
    [current, sortedOn] = [view, standing()];
    const [, listed, headed] = VIEWS[view], list = listed();
    fill(heading, headed(list));
    fill(confusions, view === "confusions" && h("div.matrix", {}, matrix(list)));
    pictures.show(view === "confusions" ? [] : list);
    update();
  }

  function update() {
    const views = Object.keys(VIEWS).filter((view) => view === current || hasAny(view));
    if (!store.images.length) current = null;
    else if (!current) return open(views[0]);
    refill(nav, views.map((view) => button(VIEWS[view][0], () => open(view), "", { id: view, ariaPressed: view === current })));
    resort.hidden = sortedOn === standing();
    pictures.update();
  }

  const element = h("div", {}, nav, confusions, h("div.row.heading", {}, heading, resort, pictures.selectAll), pictures.element);
  return { element, update, begin: () => { current = null; update(); } };
}
