// node typeset.js KATEX FOLDER: typesets the formulas in a built site, so that a browser needs no
// script for them. A formula that KaTeX cannot read fails the build.
const fs = require("fs");
const path = require("path");

const [katexFile, folder] = process.argv.slice(2);
const katex = require(katexFile);
const formula = /<(span|div) class="arithmatex">\\[([](.*?)\\[)\]]<\/\1>/gs;
const entities = { "&lt;": "<", "&gt;": ">", "&amp;": "&" };

function typeset(_, tag, html) {
  const tex = html.replace(/&(lt|gt|amp);/g, (entity) => entities[entity]);
  return katex.renderToString(tex, { displayMode: tag === "div", strict: "error" });
}

for (const name of fs.readdirSync(folder, { recursive: true })) {
  if (!name.endsWith(".html")) continue;
  const file = path.join(folder, name);
  fs.writeFileSync(file, fs.readFileSync(file, "utf8").replace(formula, typeset));
}
