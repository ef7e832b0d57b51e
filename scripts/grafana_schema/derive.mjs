// Turn Grafana's published TypeScript types and id lists into build/grafana/schema.json, for the tests.
// Usage: node scripts/grafana_schema/derive.mjs
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { fileURLToPath } from "node:url";

const here = path.dirname(fileURLToPath(import.meta.url));
const build = path.resolve(here, "../../build/grafana");
const run = (command, ...args) =>
  execFileSync(command, args, { cwd: build, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] });

fs.mkdirSync(path.join(build, "data"), { recursive: true });
process.chdir(build);
fs.copyFileSync(path.join(here, "package.json"), "package.json");
const manifest = JSON.parse(fs.readFileSync("package.json", "utf8"));
run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--loglevel=error");
const tarball = run("npm", "pack", "--loglevel=error", manifest.config.unpack).trim();
run("tar", "-xzf", tarball, "-C", "data", "--strip-components=1");

const raw = "./node_modules/@grafana/schema/dist/types/raw";
const panels = {
  heatmap: "heatmap",
  stat: "stat",
  "state-timeline": "statetimeline",
  table: "table",
  timeseries: "timeseries",
  trend: "trend",
};
const imports = [`import * as dashboard from "${raw}/dashboard/x/types.gen";`];
const members = ["dashboard: dashboard.Dashboard", "field: dashboard.FieldConfig"];
for (const [type, name] of Object.entries(panels)) {
  imports.push(`import * as ${name} from "${raw}/composable/${name}/panelcfg/x/types.gen";`);
  members.push(`"${type}.options": ${name}.Options`);
  if (type !== "stat") members.push(`"${type}.custom": ${name}.FieldConfig`);
}
fs.writeFileSync("types.ts", `${imports.join("\n")}\nexport interface Types { ${members.join("; ")} }\n`);
const compilerOptions = { strict: true, module: "esnext", moduleResolution: "bundler", types: [], lib: ["es5"] };
fs.writeFileSync("tsconfig.json", JSON.stringify({ compilerOptions, files: ["types.ts"] }));
const { createGenerator } = createRequire(path.join(build, "package.json"))("ts-json-schema-generator");
const options = { tsconfig: "tsconfig.json", expose: "none", topRef: false, jsDoc: "none", skipTypeCheck: true };
const { properties: types, definitions } = createGenerator(options).createSchema("Types");

function ids(file, pattern) {
  const text = fs.readFileSync(path.join("data/dist/esm", file), "utf8");
  const found = [...text.matchAll(pattern)].map((match) => match[1]);
  if (!found.length) throw new Error(`no ids in ${file}: has the package's layout changed?`);
  return found;
}
const enumeration = (name) => new RegExp(`${name}\\d*\\["\\w+"\\] = "([^"]+)"`, "g");
const derived = {
  version: manifest.dependencies["@grafana/schema"],
  types,
  definitions,
  units: ids("valueFormats/categories.mjs", /\bid: "([^"]+)"/g),
  reducers: ids("transformations/fieldReducer.mjs", enumeration("ReducerID")),
  transformations: ids("transformations/transformers/ids.mjs", enumeration("DataTransformerID")),
  matchers: ids("transformations/matchers/ids.mjs", enumeration("FieldMatcherID")),
};
fs.writeFileSync("schema.json", JSON.stringify(derived));
console.log(path.join(build, "schema.json"));
