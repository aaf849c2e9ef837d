// Shows the view that the address names.
import "./captions.js";
import "./picture.js";
import "./similarity.js";
import { byId } from "./shared.js";

const views = [...document.querySelectorAll("[data-view]")];
let endpoints = {};

function show() {
  const current = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== current;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${current.dataset.view}` ? "page" : null;
  }
  byId("endpoint").textContent = endpoints[current.dataset.endpoint] ?? "";
}

addEventListener("hashchange", show);
show();
endpoints = await (await fetch("api/endpoints")).json();
show();
