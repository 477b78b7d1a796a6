// Starts the console.

import { signOut, watchConnection } from "./api.js";
import { addSourcePage } from "./pages/add-source.js";
import { editorPage } from "./pages/editor.js";
import { secretsPage } from "./pages/secrets.js";
import { sinkPage, sinksPage } from "./pages/sinks.js";
import { sourcePage, sourcesPage } from "./pages/sources.js";
import { triggerPage, triggersPage } from "./pages/triggers.js";
import { startRouter } from "./router.js";
import { timelinePage } from "./timeline/page.js";

const theme = document.querySelector("#theme");
theme.value = document.documentElement.dataset.theme = localStorage.theme ?? "";
theme.onchange = () => (localStorage.theme = document.documentElement.dataset.theme = theme.value);

document.querySelector("#sign-out").onclick = signOut;

watchConnection((problem) => {
  const banner = document.querySelector("#connection");
  if (banner.textContent !== problem) banner.textContent = problem;
  document.body.classList.toggle("offline", Boolean(problem));
});

startRouter({
  sources: sourcesPage,
  "sources/+": addSourcePage,
  "sources/*": sourcePage,
  "sources/*/edit": editorPage("source"),
  timeline: timelinePage,
  sinks: sinksPage,
  "sinks/+": editorPage("sink"),
  "sinks/*": sinkPage,
  "sinks/*/edit": editorPage("sink"),
  triggers: triggersPage,
  "triggers/+": editorPage("trigger"),
  "triggers/*": triggerPage,
  "triggers/*/edit": editorPage("trigger"),
  secrets: secretsPage,
});
