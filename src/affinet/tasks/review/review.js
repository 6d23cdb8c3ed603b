// File names reach the document only as textContent or as an attribute's value.

const $ = (id) => document.getElementById(id);
const { pages, failures, doubts, crops } = JSON.parse($("data").textContent);
const STORAGE_KEY = `affinet-review-${$("data").dataset.key}`;
const CARD = { list: [146, 186], overview: [210, 270] };
const CARD_TEXT = 54, PANE_PADDING = 34, ZOOM = 2.4, CORNER_REACH = 0.03;
const handles = [...document.querySelectorAll(".corner")];
const inFileOrder = [...pages].sort((a, b) => a.picture - b.picture);

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const rounded = (number) => Math.round(number * 100) / 100 + 0;
const wrapped = (degrees) => degrees - 360 * Math.ceil((degrees - 180) / 360);
const clamped = (number, least, most) => Math.min(Math.max(number, least), most);
// Line breaks and marks that reverse the text are spelled out, as the command prints them.
const printable = (text) => text.replace(/[\p{Cc}\p{Cs}\p{Bidi_Control}]/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
const isOn = (id) => $(id).getAttribute("aria-pressed") === "true";
const setOn = (id, on) => $(id).setAttribute("aria-pressed", on);

// What has been decided, by the page's picture. {} accepts the run's result; a correction is
// {angle}, {corners} or {alone: true}.

const decisions = new Map(restored() ?? pages.filter((page) => page.given).map((page) => [page.picture, {}]));
let unsaved = false;

function restored() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function remember() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...decisions]));
  } catch {
    // Private windows may have no storage. Leaving the page still asks first.
  }
}

const isCorrected = (page) => Object.keys(decisions.get(page.picture) ?? {}).length > 0;

function poseOf(page) {
  if (isCorrected(page)) return decisions.get(page.picture);
  if (!page.result) return { alone: true };
  return page.frame || (page.given && page.corners) ? { corners: page.corners ?? page.frame } : { angle: page.angle };
}

function viewOf(page) {
  if (!isCorrected(page)) return resultView(page);
  const { angle = 0, corners } = poseOf(page);
  return corners ? frontView(page, corners, crops ? 0 : 0.06) : rotatedView(page, angle);
}

function lineOf(page) {
  // The run's own angle keeps a perspective that has no corners, and lets a straight page be cropped.
  const isOwnAngle = !isCorrected(page) && (page.frame ? !page.corners : page.reason === "straight");
  const pose = isOwnAngle ? { angle: page.angle } : poseOf(page);
  const correction = pose.alone ? { angle: 0, changed: false } : pose;
  return JSON.stringify({ input: page.input, page: page.page, ...correction, sha256: page.sha256 ?? undefined });
}

function save() {
  const lines = inFileOrder.filter((page) => decisions.has(page.picture)).map((page) => `${lineOf(page)}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  link.download = "corrections.jsonl";
  link.click();
  unsaved = false;
  render();
}

// Showing

let shown = pages, index = 0, beforeMatrix = null;
const cards = new Map();
const current = () => shown[index];

function labelBadge(badge, page) {
  const [kind, text] = isCorrected(page) ? ["corrected", "corrected"]
    : decisions.has(page.picture) ? ["accepted", "accepted"]
    : page.doubt ? ["doubtful", page.doubt]
    : ["", page.result ? "straightened" : page.reason ?? "left alone"];
  badge.className = `badge ${kind}`;
  badge.textContent = text;
}

function cardLayout() {
  const [least, height] = CARD[isOn("overview") ? "overview" : "list"];
  const columns = Math.max(1, Math.floor($("list").clientWidth / least));
  return { columns, width: $("list").clientWidth / columns, height };
}

/** Only the cards in view exist, so that the number of pages does not matter. */
function renderList() {
  const { columns, width, height } = cardLayout(), list = $("list");
  $("cards").style.height = `${Math.ceil(shown.length / columns) * height}px`;
  const first = Math.max(0, Math.floor(list.scrollTop / height) - 1) * columns;
  const visible = shown.slice(first, (Math.ceil((list.scrollTop + list.clientHeight) / height) + 1) * columns);
  for (const [page, card] of cards) {
    if (!visible.includes(page)) {
      card.remove();
      cards.delete(page);
    }
  }
  visible.forEach((page, offset) => {
    if (!cards.has(page)) cards.set(page, $("cards").appendChild($("card").content.firstElementChild.cloneNode(true)));
    const card = cards.get(page), place = first + offset;
    Object.assign(card.style, {
      left: `${(place % columns) * width}px`, top: `${Math.floor(place / columns) * height}px`,
      width: `${width}px`, height: `${height}px`,
    });
    card.dataset.place = place;
    card.title = printable(page.input);
    card.setAttribute("aria-selected", place === index);
    card.querySelector(".name").textContent = (page.severalPages ? `p. ${page.page} · ` : "") + printable(page.input.split(/[/\\]/).pop());
    labelBadge(card.querySelector(".badge"), page);
    draw(card.querySelector(".stage"), page, viewOf(page), [width - 16, height - CARD_TEXT]);
  });
}

function renderHeader() {
  const doubtful = pages.filter((page) => page.doubt);
  const checked = doubtful.filter((page) => decisions.has(page.picture)).length;
  Object.assign($("progress"), { max: doubtful.length || 1, value: checked, hidden: !doubtful.length });
  const progress = doubtful.length ? `${checked.toLocaleString("en")} of ${count(doubtful.length, "doubtful page")} checked` : "No page is doubtful";
  $("tally").textContent = `${progress} · ${pages.filter(isCorrected).length.toLocaleString("en")} corrected · ${count(pages.length, "page")} in all`;
  $("save").disabled = !decisions.size && !unsaved;
  $("save-label").textContent = unsaved ? "Save corrections •" : "Save corrections";
}

function paneBox(pane) {
  const zoom = isOn("zoom") ? ZOOM : 1;
  return [(pane.offsetWidth - PANE_PADDING) * zoom, (pane.offsetHeight - PANE_PADDING) * zoom];
}

/** Where the handles start: the paper's corners if they are known, or else just inside the result. */
function cornersOf(page) {
  const { angle = 0, corners } = poseOf(page);
  if (corners || (page.corners && !isCorrected(page))) return corners ?? page.corners;
  const { matrix, size } = rotatedView(page, angle), sides = rotatedView(page, 90 * Math.round(angle / 90)).size;
  const share = 0.45 * Math.min(sides[0] / size[0], sides[1] / size[1]);
  return [[-1, -1], [1, -1], [1, 1], [-1, 1]].map(
    (signs) => mapped(inverse(matrix), signs.map((sign, axis) => size[axis] / 2 + sign * share * sides[axis])),
  );
}

function renderPage(page) {
  const pose = poseOf(page), angle = pose.angle ?? 0, editsCorners = isOn("corners");
  $("name").textContent = printable(page.input);
  $("page-number").textContent = page.severalPages ? `page ${page.page}` : "";
  $("position").textContent = `${(index + 1).toLocaleString("en")} of ${shown.length.toLocaleString("en")}`;
  labelBadge($("badge"), page);
  $("why").textContent = [
    doubts[page.doubt], (!page.doubt || page.doubt === "unsure") && `Confidence ${page.confidence.toFixed(2)}.`,
  ].filter(Boolean).join(" ");
  $("before-caption").textContent = editsCorners ? "Before: drag 1 to the paper's top left corner, and the others clockwise" : "Before";
  const turn = `${rounded(Math.abs(angle))}° ${angle < 0 ? "counter-clockwise" : "clockwise"}`;
  $("after-caption").textContent = `After: ${pose.corners ? "perspective corrected" : pose.alone ? "left alone" : angle ? `rotated ${turn}` : "not rotated"}`;

  beforeMatrix = draw($("before").querySelector(".stage"), page, rotatedView(page, 0), paneBox($("before")));
  draw($("after").querySelector(".stage"), page, viewOf(page), paneBox($("after")));
  const points = cornersOf(page).map((corner) => mapped(beforeMatrix, corner));
  const outlined = editsCorners || (pose.corners && pose.corners !== page.frame);
  $("outline").firstElementChild.setAttribute("points", outlined ? points.join(" ") : "");
  handles.forEach((handle, i) => {
    handle.hidden = !editsCorners;
    Object.assign(handle.style, { left: `${points[i][0]}px`, top: `${points[i][1]}px` });
  });
  $("gridlines").hidden = !isOn("grid");
  $("after").firstElementChild.classList.toggle("turnable", !pose.corners);

  for (const input of [$("slider"), $("skew")]) {
    input.disabled = Boolean(pose.corners);
    if (input !== document.activeElement) input.value = rounded(angle - 90 * Math.round(angle / 90));
  }
  $("corners").disabled = page.onlyAffine;
  $("corners").title = page.onlyAffine ? "In a PDF, only a page that is a single photo has corners to drag" : "";
  $("guess").disabled = Math.abs(wrapped(page.estimate - page.angle)) < 0.2;
  $("reset").disabled = !decisions.has(page.picture);
  $("previous").disabled = index === 0;
  $("next").disabled = index === shown.length - 1;
}

function render() {
  document.querySelector("main").hidden = !current();
  $("nothing").hidden = Boolean(current());
  renderHeader();
  if (current()) renderPage(current());
  renderList();
}

// Acting

function go(place) {
  index = clamped(place, 0, Math.max(shown.length - 1, 0));
  setOn("corners", false);
  if (document.activeElement.matches("#skew, #slider, .corner")) document.activeElement.blur();
  const { columns, height } = cardLayout(), list = $("list"), top = Math.floor(index / columns) * height;
  $("cards").style.height = `${Math.ceil(shown.length / columns) * height}px`;
  list.scrollTop = clamped(list.scrollTop, top + height - list.clientHeight, top);
  render();
}

/** The list changes only here, so that a page does not vanish while it is being corrected. */
function filter() {
  const page = current(), text = $("search").value.normalize().toLowerCase(), kind = $("filter").value;
  const wanted = {
    doubtful: (one) => one.doubt, open: (one) => !decisions.has(one.picture), corrected: isCorrected,
  }[kind] ?? (() => true);
  shown = (kind === "files" ? inFileOrder : pages).filter((one) => wanted(one) && one.input.normalize().toLowerCase().includes(text));
  go(shown.indexOf(page));
}

function decide(decision) {
  if (decision) decisions.set(current().picture, decision);
  else decisions.delete(current().picture);
  unsaved = true;
  remember();
  render();
}

const rotateTo = (degrees) => decide({ angle: rounded(wrapped(degrees)) });

function rotateBy(degrees) {
  const { angle = 0, corners } = poseOf(current());
  if (corners) {
    if (degrees % 90 === 0) decide({ corners: corners.map((_, i) => corners[(i + 4 - degrees / 90) % 4]) });
  } else {
    rotateTo(angle + degrees);
  }
}

function moveCorner(number, point) {
  const page = current(), corners = [...cornersOf(page)];
  corners[number] = point.map((x, axis) => clamped(x, -CORNER_REACH * page.size[axis], (1 + CORNER_REACH) * page.size[axis]));
  if (isClockwiseConvex(corners)) decide({ corners: corners.map((corner) => corner.map(rounded)) });
}

function toggle(id) {
  setOn(id, !isOn(id));
  render();
}

const actions = {
  accept() {
    if (!decisions.has(current().picture)) decide({});
    go(index + 1);
  },
  previous: () => go(index - 1),
  next: () => go(index + 1),
  left: () => rotateBy(-90),
  right: () => rotateBy(90),
  flip: () => rotateBy(180),
  guess: () => rotateTo(current().estimate),
  alone: () => decide({ alone: true }),
  reset: () => decide(null),
  grid: () => toggle("grid"),
  corners() {
    if (isOn("overview")) actions.overview();
    toggle("corners");
    handles[0].focus();
  },
  zoom() {
    toggle("zoom");
    for (const pane of [$("before"), $("after")]) {
      pane.scrollTo((pane.scrollWidth - pane.clientWidth) / 2, (pane.scrollHeight - pane.clientHeight) / 2);
    }
  },
  overview() {
    setOn("overview", document.body.classList.toggle("overview"));
    go(index);
  },
  save,
  help: () => $("help-dialog").showModal(),
  "show-failures": () => $("failures-dialog").showModal(),
};
const BUTTON_KEYS = {
  enter: "accept", a: "accept", k: "previous", j: "next", l: "left", r: "right", f: "flip", b: "guess",
  0: "alone", u: "reset", c: "corners", g: "grid", z: "zoom", o: "overview", s: "save", "?": "help",
};
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

function onArrow([x, y], far) {
  const corner = handles.indexOf(document.activeElement);
  if (corner >= 0) {
    const [u, v] = mapped(beforeMatrix, cornersOf(current())[corner]), step = far ? 10 : 1;
    moveCorner(corner, mapped(inverse(beforeMatrix), [u + step * x, v + step * y]));
  } else if (isOn("overview")) {
    go(index + x + y * cardLayout().columns);
  } else if (y) {
    go(index + y);
  } else {
    rotateBy(x * (far ? 1 : 0.1));
  }
}

/** False if the key is not one of ours. */
function onKey(key, shift) {
  const { columns, height } = cardLayout(), screen = columns * Math.max(1, Math.floor($("list").clientHeight / height));
  const jumps = { home: 0, end: shown.length, pageup: index - screen, pagedown: index + screen };
  if (key === "/") $("search").focus();
  else if (!current() && !"so?".includes(key)) return false;
  else if (key in BUTTON_KEYS) $(BUTTON_KEYS[key]).click();
  else if (key in ARROWS) onArrow(ARROWS[key], shift);
  else if (key in jumps) go(jumps[key]);
  else if (key === "escape") isOn("overview") ? actions.overview() : go(index);
  else if (isOn("corners") && handles[key - 1]) handles[key - 1].focus();
  else if (key === "n") {
    const later = shown.findIndex((page, place) => place > index && !decisions.has(page.picture));
    if (later >= 0) go(later);
  } else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), target = event.target;
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (key !== "s" || event.altKey) return;
  } else if (document.querySelector("dialog[open]")) {
    return;
  } else if (target.matches("input, select")) {
    if (key === "escape" || (key === "enter" && target !== $("filter"))) {
      target.blur();
      render();
    }
    return;
  } else if (key === "enter" && target.matches("button:not(.corner)")) {
    return;
  }
  if (onKey(key, event.shiftKey)) event.preventDefault();
});

for (const [id, action] of Object.entries(actions)) {
  $(id).addEventListener("click", action);
  // A clicked button takes no focus, so that Enter still accepts the page.
  $(id).addEventListener("mousedown", (event) => {
    event.preventDefault();
    if (document.activeElement.matches("input, select")) document.activeElement.blur();
  });
}

/** `begin` is given the first event, and returns the handler of the moves that follow. */
function onDrag(element, begin) {
  element.addEventListener("pointerdown", (start) => {
    if (start.button) return;
    element.setPointerCapture(start.pointerId);
    element.onpointermove = begin(start);
  });
  element.addEventListener("lostpointercapture", () => (element.onpointermove = null));
}

handles.forEach((handle, number) => onDrag(handle, (start) => {
  const [x, y] = mapped(beforeMatrix, cornersOf(current())[number]);
  handle.focus();
  return (event) => moveCorner(number, mapped(inverse(beforeMatrix), [x + event.clientX - start.clientX, y + event.clientY - start.clientY]));
}));

onDrag($("after").firstElementChild, (start) => {
  const { angle = 0, corners } = poseOf(current()), box = start.currentTarget.getBoundingClientRect();
  const bearing = (event) => Math.atan2(event.clientY - box.top - box.height / 2, event.clientX - box.left - box.width / 2);
  let began = false;
  return (event) => {
    began ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 3; // A click is no drag.
    if (began && !corners) rotateTo(angle + (bearing(event) - bearing(start)) * 180 / Math.PI);
  };
});

for (const input of [$("slider"), $("skew")]) {
  let quarters = 0; // Fixed while it is edited, since 45 degrees belong to two quarter turns.
  input.addEventListener("focus", () => (quarters = Math.round((poseOf(current()).angle ?? 0) / 90)));
  input.addEventListener("input", () => {
    if (Number.isFinite(input.valueAsNumber)) rotateTo(90 * quarters + clamped(input.valueAsNumber, -45, 45));
  });
}
$("slider").addEventListener("pointerdown", () => $("slider").focus());
$("slider").addEventListener("pointerup", () => $("slider").blur());

$("cards").addEventListener("click", (event) => {
  const card = event.target.closest(".card");
  if (card) go(Number(card.dataset.place));
});
$("cards").addEventListener("dblclick", () => isOn("overview") && actions.overview());
$("list").addEventListener("scroll", renderList);
$("search").addEventListener("input", filter);
$("filter").addEventListener("change", () => {
  $("filter").blur(); // Or it would take the letters that are meant for the page.
  filter();
});
addEventListener("resize", render);
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

$("show-failures").hidden = !failures.length;
$("show-failures").textContent = `${count(failures.length, "file")} failed`;
for (const error of failures) $("failures").appendChild(document.createElement("li")).textContent = printable(error);
filter();
go(shown.findIndex((page) => !decisions.has(page.picture)));
