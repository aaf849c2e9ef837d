// Draws the captions and the sound level. The endpoint's words only ever go in as text.
import { byId } from "./shared.js";

const BAR_PIXELS = 12;
const list = byId("transcript");
const canvas = byId("levels");
const levels = new Array(canvas.width / BAR_PIXELS).fill(0);
let openLine = null;

function element(tag, className = "") {
  return Object.assign(document.createElement(tag), { className });
}

function line() {
  if (!openLine) {
    const [row, text] = [element("li"), element("p")];
    openLine = { row, time: element("time"), committed: element("span", "committed"), tentative: element("span", "tentative") };
    openLine.tentative.ariaHidden = "true"; // A screen reader should read each word once.
    text.dir = "auto";
    text.append(openLine.committed, openLine.tentative);
    row.append(openLine.time, text);
    list.append(row);
  }
  return openLine;
}

const DRAW = {
  partial({ text }) {
    if (text || openLine) line().tentative.textContent = text;
  },
  delta({ text }) {
    const { committed, tentative } = line();
    const guess = tentative.textContent;
    committed.append(text);
    tentative.textContent = guess.startsWith(text) ? guess.slice(text.length) : "";
  },
  segment({ text, start }) {
    const { time, committed, tentative } = line();
    time.textContent = `${Math.floor(start / 60)}:${String(Math.floor(start % 60)).padStart(2, "0")}`;
    committed.textContent = text;
    tentative.remove();
    openLine = null;
  },
};

export function draw(event) {
  const following = list.scrollHeight - list.scrollTop - list.clientHeight < 80;
  DRAW[event.type]?.(event);
  if (following) list.scrollTop = list.scrollHeight;
}

/** Drops the words that will now never be committed. */
export function settle() {
  openLine?.tentative.remove();
  if (openLine && !openLine.committed.textContent) openLine.row.remove();
  openLine = null;
}

export function clear() {
  list.replaceChildren();
  openLine = null;
  levels.fill(0);
}

export function text() {
  return [...list.querySelectorAll(".committed")].map((words) => words.textContent.trim()).join("\n");
}

export function drawLevel(samples) {
  const power = samples.reduce((sum, sample) => sum + sample * sample, 0) / (samples.length || 1);
  levels.shift();
  levels.push(Math.min(1, 2 * power ** 0.25));
  const pen = canvas.getContext("2d");
  pen.clearRect(0, 0, canvas.width, canvas.height);
  levels.forEach((level, index) => {
    const height = Math.max(5, level * canvas.height);
    pen.fillStyle = `rgb(240 181 107 / ${0.1 + (0.9 * index) / levels.length})`;
    pen.beginPath();
    pen.roundRect(index * BAR_PIXELS, (canvas.height - height) / 2, 5, height, 3);
    pen.fill();
  });
}
