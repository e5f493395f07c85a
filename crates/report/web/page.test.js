// The report page in a real browser, and the samples against the published schemas.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join, resolve } from "node:path";
import { after, before, test } from "node:test";
import { pathToFileURL } from "node:url";
import Ajv from "ajv/dist/2020.js";
import { chromium } from "playwright-core";
// Newer versions send a command that Firefox ESR lacks.
import { firefox } from "playwright-for-firefox";

const kvferry = resolve(process.env.KVFERRY ?? "../../../target/debug/kvferry");
const onPath = (name) => process.env.PATH.split(delimiter).map((folder) => join(folder, name)).find(existsSync);
const readJson = (path) => JSON.parse(readFileSync(path, "utf8"));
const sample = (kind) => readJson(`../../results/tests/samples/${kind}.json`);
const folder = mkdtempSync(join(tmpdir(), "kvferry-page-"));
let browser;

const inFirefox = process.env.BROWSER_KIND === "firefox";

before(async () => {
  const [variable, program] = inFirefox ? ["FIREFOX", "firefox-esr"] : ["CHROMIUM", "chromium"];
  const executablePath = process.env[variable] ?? onPath(program);
  assert.ok(executablePath, `install ${program}, or set ${variable} to a browser's path`);
  // That channel drives an unmodified Firefox, through WebDriver BiDi.
  browser = await (inFirefox ? firefox.launch({ executablePath, channel: "moz-firefox" }) : chromium.launch({ executablePath }));
});

after(async () => {
  await browser?.close();
  rmSync(folder, { recursive: true });
});

const run = (...words) => execFileSync(kvferry, words, { cwd: folder, stdio: "pipe" });

/** Opens the report of `results`, which are objects or files' names, and runs `check`. */
function withPage(results, options, check) {
  const names = results.map((result, index) => {
    if (typeof result === "string") return result;
    writeFileSync(join(folder, `${index}.json`), JSON.stringify(result));
    return `${index}.json`;
  });
  run("report", ...names, "--html", "page.html");
  return withLastPage(options, check);
}

/** Opens `page.html` offline, runs `check`, and fails on any error or request. */
async function withLastPage(options, check) {
  const url = pathToFileURL(join(folder, "page.html")).href;
  const page = await browser.newPage({ offline: !inFirefox, ...options });
  const trouble = [];
  page.on("pageerror", (error) => trouble.push(error.message));
  page.on("console", (message) => ["error", "warning"].includes(message.type()) && trouble.push(message.text()));
  page.on("request", (request) => request.url() === url || /^(data|blob):/.test(request.url()) || trouble.push(request.url()));
  await page.goto(url);
  await check(page);
  await page.close();
  assert.deepEqual(trouble, []);
}

const pairs = () => ["profile", "profile", "transfer", "transfer"].map(sample);
const figure = (page, title) => page.locator("figure", { has: page.getByRole("heading", { name: title }) }).first();

/** The tooltip's text with the pointer at a share of the plot's width. */
async function tipAt(shown, share, down = 0.25) {
  const plot = shown.locator(".plot");
  const { width, height } = await plot.boundingBox();
  await plot.hover({ position: { x: width * share, y: height * down } });
  return (await shown.locator(".tip").innerText()).replace(/\s+/g, " ");
}

test("every plot of every figure draws its data", () =>
  withPage(pairs(), {}, async (page) => {
    const marks = await page.$$eval("figure", (figures) =>
      figures.flatMap((shown) => {
        const choices = Math.max(1, shown.querySelectorAll(".switch button").length);
        return Array.from({ length: choices }, (_, index) => {
          shown.querySelectorAll(".switch button")[index]?.click();
          const filled = [...shown.querySelectorAll("svg path")].filter((path) => path.getAttribute("fill") !== "none");
          return [shown.querySelector("h3").textContent, filled.length];
        });
      }),
    );
    assert.ok(marks.length > 40);
    assert.deepEqual(marks.filter(([, count]) => count < 3), []);
  }));

test("hovering gives values, axes are logarithmic, and a legend entry hides its trace", () =>
  withPage(pairs(), {}, async (page) => {
    const time = figure(page, "Time by size");
    assert.match(await tipAt(time, 0.6), /size 48 MiB requests 11\.1 ms/);
    const ticks = await time.locator("svg text").allTextContents();
    assert.ok(["1 ms", "10 ms", "100 ms"].every((tick) => ticks.includes(tick)), `${ticks}`);
    assert.match(await tipAt(time, 0.95), /stalled 535 ms/);
    await time.getByRole("button", { name: "cold or stalled" }).click();
    assert.doesNotMatch(await tipAt(time, 0.95), /stalled/);

    const map = figure(page, "Every head");
    await map.getByRole("button", { name: "class" }).click();
    assert.equal(await tipAt(map, 0.9), "layer 5 query head 0 0.json retrieval 1.json retrieval");
  }));

test("handoffs show fidelity against bytes, and each its timeline", () =>
  withPage([sample("handoff"), { ...sample("handoff"), codec: "int8", bytes: 1800000, mean_kl: 0.00002 }], {}, async (page) => {
    const together = page.locator("figure").last();
    assert.match(await tipAt(together, 0.9), /56\.3% int8 0\.00002/);
    assert.match(await tipAt(figure(page, "Timeline by layer"), 0.95), /layer 3 final in prefill 400 ms landed in decode 401 ms/);
  }));

test("the theme follows the system until the button is pressed", { skip: inFirefox && "its theme cannot be set" }, () =>
  withPage([sample("transfer")], { colorScheme: "dark" }, async (page) => {
    const look = () =>
      page.evaluate(() => [getComputedStyle(document.body).backgroundColor, document.querySelector("svg text").getAttribute("fill")]);
    assert.deepEqual(await look(), ["rgb(15, 18, 23)", "#9aa4b4"]);
    await page.getByRole("button", { name: "Light theme" }).click();
    assert.deepEqual(await look(), ["rgb(246, 247, 249)", "#5a6372"]);
  }));

test("nothing is wider than a phone", () =>
  withPage(pairs(), { viewport: { width: 360, height: 740 } }, async (page) => {
    await page.$$eval("details", (all) => all.forEach((details) => (details.open = true)));
    assert.equal(await page.$eval("html", (root) => root.scrollWidth - root.clientWidth), 0);
  }));

test("print is light, unfolded and as narrow as paper, and the screen comes back", { skip: inFirefox && "only Chromium prints to PDF" }, () =>
  withPage([sample("profile")], { colorScheme: "dark" }, async (page) => {
    await page.evaluate(() => {
      const state = () => [
        document.documentElement.dataset.theme,
        document.querySelectorAll(".table:not([open])").length > 0,
        Math.max(...[...document.querySelectorAll("svg")].map((svg) => svg.getAttribute("width"))) < 700,
      ];
      window.states = [];
      ["beforeprint", "afterprint"].forEach((event) => addEventListener(event, () => states.push(state())));
    });
    await page.pdf();
    assert.deepEqual(await page.evaluate("states"), [["light", false, true], ["dark", true, false]]);
  }));

test("a file's text stays text in headings, legends and tooltips", () => {
  const hostile = "</script><!--<img src=x onerror=alert(1)>{a|b}";
  const [profile, transfer] = [sample("profile"), sample("transfer")];
  profile.model = profile.by_text[0].name = hostile;
  transfer.rows.forEach((row) => (row.transport = hostile));
  return withPage([profile, transfer], {}, async (page) => {
    assert.equal(await page.locator("h2").first().textContent(), hostile);
    assert.ok((await tipAt(figure(page, "Time by size"), 0.6)).includes(hostile));
    assert.ok((await tipAt(figure(page, "Keys needed, by text"), 0.15)).includes(hostile));
    assert.equal(await page.locator("img").count(), 0);
  });
});

/** Presses a figure's button, and returns the bytes that it saves. */
async function saved(shown, format) {
  const bytes = await shown.evaluate(
    (element, name) =>
      new Promise((resolve) => {
        URL.createObjectURL = (blob) => blob.arrayBuffer().then((buffer) => resolve(new Uint8Array(buffer).reduce((text, byte) => text + String.fromCharCode(byte), "")));
        HTMLAnchorElement.prototype.click = () => {};
        [...element.querySelectorAll(".save button")].find((button) => button.textContent === name).click();
      }),
    format,
  );
  return Buffer.from(bytes, "latin1");
}

test("a plot saves with its titles and legend, and its data with units", () => {
  const transfer = sample("transfer");
  transfer.rows.forEach((row) => (row.transport = "=1+1"));
  return withPage([transfer, sample("profile")], {}, async (page) => {
    const time = figure(page, "Time by size");
    const svg = `${await saved(time, "SVG")}`;
    assert.deepEqual(["Time by size", "total time", "size", "10 ms", "cold or stalled"].filter((text) => !svg.includes(`>${text}<`)), []);
    const png = await saved(time, "PNG");
    assert.deepEqual([`${png.subarray(1, 4)}`, png.readUInt32BE(16)], ["PNG", 2160]);
    assert.match(`${await saved(time, "CSV")}`, /^"series","drawn as","size \(bytes\)","total time \(s\)".*\r\n"'=1\+1","line",1572864,/);
    assert.match(`${await saved(figure(page, "Every head"), "SVG")}`, />query head<[^]*>100%<|>100%<[^]*>query head</);
  });
});

test("all maps share one switch and one scale", () => {
  const [first, second] = [sample("profile"), sample("profile")];
  second.by_head[0].entropy_bits = 40.5;
  return withPage([first, second], {}, async (page) => {
    await figure(page, "Every head").getByRole("button", { name: "entropy" }).click();
    const legends = await page.locator(".legend:has(.ramp)").allTextContents();
    assert.deepEqual(legends, Array(4).fill("entropy in bits041"));
  });
});

test("a request's tooltip has its id", () => {
  const transfer = sample("transfer");
  transfer.rows.forEach((row, index) => (row.req_ids = [`id-${index}`]));
  const slowest = transfer.rows.findIndex((row) => row.rx_total_s > 0.5);
  return withPage([transfer], {}, async (page) =>
    assert.match(await tipAt(figure(page, "Time by size"), 0.95, 0.12), new RegExp(`request id-${slowest} \\(row ${slowest}\\)`)),
  );
});

test("on a phone a wide table says that it scrolls, and keeps its first column", () =>
  withPage([sample("transfer")], { viewport: { width: 390, height: 740 } }, async (page) => {
    const table = page.locator(".table").first();
    assert.ok(await table.locator(".hint").isVisible());
    const left = async () => (await table.locator("td").first().boundingBox()).x;
    const before = await left();
    assert.ok((await table.locator("div").evaluate((frame) => ((frame.scrollLeft = 999), frame.scrollLeft))) > 50);
    assert.equal(await left(), before);
  }));

test("on a phone no figure shows without its first digits", () =>
  withPage([sample("transfer")], { viewport: { width: 390, height: 740 } }, async (page) => {
    const seen = await page.locator(".table div").first().evaluate(async (frame) => {
      const counts = { cut: 0, hidden: 0 };
      for (let left = 0; left < frame.scrollWidth; left += 11) {
        frame.scrollLeft = left;
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
        const edge = frame.querySelector("td").getBoundingClientRect().right;
        for (const cell of frame.querySelectorAll("td + td")) {
          const text = new Range();
          text.selectNodeContents(cell);
          const { left, right } = text.getBoundingClientRect();
          if (left < edge - 1 && right > edge) counts[getComputedStyle(cell).visibility === "hidden" ? "hidden" : "cut"]++;
        }
      }
      return counts;
    });
    assert.ok(seen.cut === 0 && seen.hidden > 0, JSON.stringify(seen));
  }));

const plotOf = async (shown) => JSON.parse(await shown.locator("script").textContent())[0][1];
const rises = (values) => values.every((value, at) => at === 0 || value >= values[at - 1]);

test("a connector's log shows where time was lost, by which requests, against a line that never falls", () =>
  withPage([resolve("../../results/tests/samples/connector.jsonl")], {}, async (page) => {
    assert.match(await page.locator(".findings").innerText(), /of the lost time was waiting for prefill/);
    assert.match(await page.locator(".table", { hasText: "Slow requests" }).textContent(), /stallchatcmpl-\w{32}-\w{8}waiting for prefill/);
    const time = figure(page, "Time by size");
    assert.ok(rises((await plotOf(time)).traces[0].points.map(([, seconds]) => seconds)));
    assert.ok((await time.locator("svg text").allTextContents()).includes("total time"));
    assert.match(await figure(page, "Where the time goes").locator(".legend").innerText(), /prefill/);
  }));

test("a run under load shows the spread of its times", () => {
  run("bench", "--tokens", "16,64", "--rate", "400", "--requests", "200", "--transport", "tcp", "--out", "load.json");
  const times = readJson(join(folder, "load.json")).rows.filter((row) => row.input_tokens_est === 16).map((row) => row.rx_total_s);
  const spread = (values) => Math.max(...values) / Math.min(...values);
  return withPage(["load.json"], {}, async (page) => {
    const dots = (await plotOf(figure(page, "Requests in order"))).traces.flatMap((trace) => trace.points);
    assert.equal(dots.length, 200);
    assert.ok(spread(dots.map(([, ratio]) => ratio)) > 0.99 * spread(times));
  });
});

test("a large log draws a fair sample, says so in its picture, and saves every row", () => {
  const rows = Array.from({ length: 20000 }, (_, index) => {
    const tokens = 100 + ((index * 7919) % 7900);
    const wire = tokens / 50000 + (index % 20 === 7 ? 0.5 : 0);
    return { input_tokens_est: tokens, total_bytes: tokens * 98304, pure_transfer_s: wire, rx_total_s: wire + 0.001, req_ids: [`=id-${index}`] };
  });
  return withPage([{ rows }, sample("profile")], {}, async (page) => {
    const time = figure(page, "Time by size");
    const drawn = Object.fromEntries((await plotOf(time)).traces.map(({ mark, points }) => [mark, points.length]));
    assert.deepEqual([drawn.dots, drawn.flags], [1140, 60]);
    const words = async (shown) => `${await saved(shown, "SVG")}`.replace(/<[^>]*>/g, "");
    assert.match(await words(time), /0\.json.*a sample: 1,200 of 20,000 requests, and 60 of the 1,000 slow ones/);
    assert.match(await words(figure(page, "Keys needed, by layer")), /made-up model.*shaded from the 10th to the 90th percentile/);
    const lines = `${await saved(time, "CSV")}`.split("\r\n");
    assert.deepEqual(["dots", "flags"].map((mark) => lines.filter((line) => line.includes(`"${mark}"`)).length), [19000, 1000]);
    assert.ok(lines.includes(`"cold or stalled","flags",${233 * 98304},0.50566,,"'=id-7 (row 7)"`));
  });
});

test("a comparison of long names fits on paper, and tells rises from falls", { skip: inFirefox && "its media cannot be set" }, () => {
  const [before, after] = [sample("transfer"), sample("transfer")];
  after.rows.forEach((row) => (row.rx_total_s = row.pure_transfer_s = row.rx_total_s * (row.input_tokens_est === 512 ? 2 : 0.5)));
  after.rows.forEach((row) => Object.assign(row, { prefill_s: 1234.5, ttft_s: 2345.6, wire_bytes: 99, req_ids: ["x".repeat(200)] }));
  const names = [before, after].map((result, index) => {
    const name = `${"a_very_long_name_".repeat(8)}${index}.json`;
    writeFileSync(join(folder, name), JSON.stringify(result));
    return name;
  });
  return withPage(names, { viewport: { width: 700, height: 990 } }, async (page) => {
    const colour = (verdict) => page.locator(`tr.${verdict} td`).last().evaluate((cell) => getComputedStyle(cell).color);
    assert.notEqual(await colour("worse"), await colour("better"));
    await page.emulateMedia({ media: "print" });
    await page.evaluate(() => dispatchEvent(new Event("beforeprint")));
    const overflows = await page.$$eval("html, .table div", (all) => all.map((it) => it.scrollWidth - it.clientWidth));
    assert.deepEqual(overflows.filter(Boolean), []);
  });
});

test("a budget is drawn, and a KL just beyond it is told from it", () =>
  withPage([{ format_version: 1, max_kl: 0.01, runs: [{ ...sample("handoff"), mean_kl: 0.01002 }] }], {}, async (page) => {
    const shown = figure(page, "Fidelity against bytes");
    assert.ok((await shown.locator("svg path[stroke-dasharray]").first().boundingBox()).width > 800);
    assert.match(await tipAt(shown, 0.9), /just over 0\.01/);
    assert.match(await page.locator(".table").first().textContent(), /0\.01002/);
  }));

/** Plans for a model of 8 billion parameters, and returns what is printed. */
function plan(flags) {
  const config = { model_type: "qwen3", num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, vocab_size: 151936 };
  writeFileSync(join(folder, "config.json"), JSON.stringify(config));
  return `${run("plan", "--model", "config.json", ...flags.split(" "))}`;
}

test("a plan gives one answer with and without its page", () => {
  const printed = plan("--tokens 8192 --link 25");
  assert.equal(plan("--tokens 8192 --link 25 --html page.html"), printed);
  return withLastPage({}, async (page) => {
    assert.ok(printed.replace(/\s+/g, " ").includes(await page.locator(".findings dd").first().innerText()));
    assert.match(await page.locator("main").innerText(), /has 25 Gbit\/s[^]*A ring marks 1 request a second/);
  });
});

test("a plan's page opens on its advice, the reasons and the planned rate", () => {
  plan("--tokens 4096:0.5,8192:0.5 --link 10 --rate 1.3 --budget 100ms --decode-busy 0.95 --requests 500 --html page.html");
  return withLastPage({}, async (page) => {
    const findings = await page.locator(".findings").innerText();
    assert.match(findings, /^Recommendation\s+[^:]*with streaming[^]*6,144 tokens, the mean length/i);
    assert.doesNotMatch(findings, /`/);
    assert.equal(await page.locator(".table[open] summary").innerText(), "Under this traffic");
    const shown = figure(page, "p99 against load");
    assert.equal(await shown.locator(".switch [aria-pressed=true]").innerText(), "Streamed");
    assert.match(await tipAt(shown, 0.15), /as planned, at 1\.3 /);
  });
});

test("the schemas accept the samples and refuse a wrong type", () => {
  const spoil = {
    handoff: (file) => (file.bytes = "few"),
    profile: (file) => (file.ctx = "many"),
    transfer: (file) => (file.rows[0].total_bytes = -1),
  };
  for (const kind of Object.keys(spoil)) {
    const validate = new Ajv({ validateFormats: false }).compile(readJson(`../../../docs/formats/${kind}.schema.json`));
    const file = sample(kind);
    assert.ok(validate(file), JSON.stringify(validate.errors));
    spoil[kind](file);
    assert.ok(!validate(file));
  }
});
