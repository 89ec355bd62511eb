const { classes, spellings, images, several, threshold, rejectsFrom } = JSON.parse(byId("data").textContent);
const PAGE = 60, MOST_MATRIX_CLASSES = 100, UNLABELLED = -1;
const corrections = new Map();
const nameOf = (label) => classes[label]?.labels.join("; ") || "No label";
const labelled = images.filter((image) => image.label !== UNLABELLED);
let waiting = [], unsaved = false;

function correct(image, label, figure) {
  if (label === image.label) corrections.delete(image);
  else corrections.set(image, label);
  figure.classList.toggle("changed", corrections.has(image));
  byId("save").disabled = !corrections.size;
  byId("save").textContent = `Save corrections (${corrections.size})`;
  unsaved = corrections.size > 0;
}

const pictureOf = (image) => `data:image/jpeg;base64,${byId("maps").checked ? image.heat : image.picture}`;

// Each gives its element, and a function that shows a class in it.
function oneLabel(image, file, choose) {
  const choice = element("select", { ariaLabel: `Right label of ${file}` });
  if (image.label === UNLABELLED) choice.add(new Option(nameOf(UNLABELLED), UNLABELLED));
  classes.forEach((entry, label) => choice.add(new Option(entry.name, label)));
  choice.onchange = () => choose(Number(choice.value));
  return [choice, (label) => (choice.value = label)];
}

function severalLabels(image, file, choose) {
  const boxes = Object.keys(spellings).map((value) => element("input", { type: "checkbox", value }));
  const onchange = () => {
    const labels = boxes.filter((box) => box.checked).map((box) => box.value);
    const known = classes.findIndex((entry) => entry.labels.length === labels.length && labels.every((name) => entry.labels.includes(name)));
    choose(known < 0 ? classes.push({ labels }) - 1 : known);
  };
  const choice = element("fieldset", { onchange, ariaLabel: `Right labels of ${file}` },
    ...boxes.map((box) => element("label", {}, box, box.value)));
  return [choice, (label) => boxes.forEach((box) => (box.checked = classes[label]?.labels.includes(box.value)))];
}

function card(image) {
  const file = image.name.split(/[\\/]/).slice(-2).join("/");
  const familiarity = image.familiarity === null ? "" : `, familiarity ${image.familiarity.toFixed(2)}`;
  const figure = element("figure", { className: corrections.has(image) ? "changed" : "" },
    element("img", { src: pictureOf(image), alt: file, image }),
    element("figcaption", { title: image.name },
      element("small", {}, file),
      element("b", {}, `Label: ${nameOf(image.label)}`),
      `Model: ${nameOf(image.predicted)}`,
      element("small", {}, `score ${image.score.toFixed(2)}${familiarity}`),
      image.defect === null ? "" : `${image.defect >= rejectsFrom ? "Reject" : "Pass"}: defect score ${image.defect.toFixed(2)}`));
  if (image.cell === null) return figure;

  const choose = (label) => { showLabel(label); correct(image, label, figure); };
  const [choice, showLabel] = (several ? severalLabels : oneLabel)(image, file, choose);
  showLabel(corrections.get(image) ?? image.label);
  figure.append(choice);
  if (image.predicted !== image.label) {
    const accept = () => choose(image.predicted);
    figure.append(element("button", { onclick: accept }, "The model is right"));
  }
  return figure;
}

function showMore() {
  const figures = waiting.splice(0, PAGE).map(card);
  byId("cards").append(...figures);
  byId("more").hidden = !waiting.length;
  return figures;
}

function show(heading, list) {
  byId("heading").textContent = heading;
  byId("cards").replaceChildren();
  waiting = [...list];
  showMore();
}

function matrix() {
  const cells = new Map();
  for (const image of labelled) {
    const key = `${image.label} ${image.predicted}`;
    (cells.get(key) ?? cells.set(key, []).get(key)).push(image);
  }
  const opener = (list) => {
    const { label, predicted } = list[0];
    const heading = `${nameOf(label)}, taken for ${nameOf(predicted)}: ${list.length}`;
    const onclick = () => { show(heading, list); byId("heading").focus(); };
    const className = label === predicted ? "right" : "";
    return element("button", { onclick, className, ariaLabel: heading, title: heading }, `${list.length}`);
  };
  const table = (heads, rows) => element("table", {},
    element("thead", {}, element("tr", {}, ...heads.map((head) => element("th", { scope: "col" }, head)))),
    element("tbody", {}, ...rows.map(([head, ...rest]) => element("tr", {},
      element("th", { scope: "row" }, head), ...rest.map((cell) => element("td", {}, cell))))));

  const used = [...new Set(labelled.flatMap((image) => [image.label, image.predicted]))].sort((a, b) => a - b);
  if (used.length > MOST_MATRIX_CLASSES) {  // nearly all of so many cells would be empty
    const mistakes = [...cells.values()].filter(([image]) => image.label !== image.predicted);
    return table(["Label", "Model", "Images"], mistakes.sort((a, b) => b.length - a.length)
      .map((list) => [nameOf(list[0].label), nameOf(list[0].predicted), opener(list)]));
  }
  const cell = (key) => (cells.has(key) ? opener(cells.get(key)) : "");
  return table(["Label ↓, model →", ...used.map(nameOf)],
    used.filter((label) => labelled.some((image) => image.label === label))
      .map((label) => [nameOf(label), ...used.map((predicted) => cell(`${label} ${predicted}`))]));
}

const ordered = (field, sign) =>
  images.filter((image) => image[field] !== null).sort((a, b) => sign * (a[field] - b[field]));
const doubted = ordered("doubt", -1), strange = ordered("familiarity", 1), defective = ordered("defect", -1);
const unknown = strange.filter((image) => image.familiarity < threshold).length;
const disputed = doubted.filter((image) => image.doubt > 0).length;
const views = {
  wrong: [doubted, `The model disputes the first ${disputed} of these labels`],
  unsure: [ordered("score", 1), "The lowest scores first"],
  unfamiliar: [strange, `The first ${unknown} are unlike all that the model was taught`],
  defects: [defective, `The model rejects the first ${defective.filter((image) => image.defect >= rejectsFrom).length}`],
  confusions: [labelled, "Choose a cell to see its images"],
};

function open(view) {
  for (const id in views) byId(id).ariaPressed = id === view;
  const isMatrix = view === "confusions", [list, heading] = views[view];
  if (isMatrix && !byId("matrix").firstChild) byId("matrix").append(matrix());
  byId("matrix").hidden = !isMatrix;
  show(heading, isMatrix ? [] : list);
}

function save() {
  const quoted = (cell) => `"${cell.replaceAll('"', '""')}"`;
  const cellOf = ([first, ...others]) => (first === undefined ? "(no label)" : [spellings[first], ...others].join(";"));
  const rows = [...corrections].map(([image, label]) => `${quoted(image.cell)},${quoted(cellOf(classes[label].labels))}\n`);
  const href = URL.createObjectURL(new Blob(["\ufeffpath,label\n", ...rows], { type: "text/csv" }));
  element("a", { href, download: "corrections.csv" }).click();
  unsaved = false;
}

for (const [id, [list]] of Object.entries(views)) {
  byId(id).hidden = !list.length;
  byId(id).onclick = () => open(id);
}
byId("save").onclick = save;
byId("maps").parentElement.hidden = images[0].heat === null;
byId("maps").onchange = () => document.querySelectorAll("figure img").forEach((shown) => (shown.src = pictureOf(shown.image)));
byId("more").onclick = () => showMore()[0].querySelector("select, input")?.focus();
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
if (images.every((image) => image.cell === null)) {
  byId("how").textContent = "To correct labels here, unpack the images into folders and review those.";
  byId("save").hidden = true;
}
open(doubted.length ? "wrong" : defective.length ? "defects" : "unsure");
