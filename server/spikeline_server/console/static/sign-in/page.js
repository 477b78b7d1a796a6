// Exchanges a one-time link, or the admin token, for a session.

const { root, link } = document.querySelector("main").dataset;
document.documentElement.dataset.theme = localStorage.theme ?? "";

async function signIn(token) {
  try {
    const headers = { Authorization: `Bearer ${token}` };
    const response = await fetch(`${root}session`, { method: "POST", headers });
    const reply = await response.json();
    if (!response.ok) throw new Error(reply.error);
    localStorage.pass = reply.pass;
    // Staying on the same URL keeps the view that was asked for.
    if (root === "./") location.reload();
    else location.replace(root);
  } catch (error) {
    document.querySelector("[role=alert]").textContent = error.message;
  }
}

document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  signIn(document.querySelector("#token").value.trim());
};
if (link) signIn(link);
