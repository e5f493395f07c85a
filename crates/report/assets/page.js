// Draws each <figure> from the JSON inside it (see src/view/chart.rs), and switches the theme.
// Text from a result file reaches the page through textContent and SVG text only, never as markup.
(() => {
  "use strict";

  const root = document.documentElement;
  const css = (name) => getComputedStyle(root).getPropertyValue(name).trim();
  const colours = (name) => css(name).split(/\s+/);
  /** The widths of a half and of a whole plot on A4 or Letter. Paper is laid out after we draw. */
  const PRINT_WIDTHS = { half: 322, wide: 676 };
  /** The room at the left of a table's cell. */
  const CELL_PADDING = 18;

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  function toggle(pressed, onclick, ...children) {
    const button = Object.assign(element("button", "", ...children), { type: "button", onclick });
    button.setAttribute("aria-pressed", pressed);
    return button;
  }

  function swatch(kind, colour) {
    const made = element("span", `swatch ${kind}`);
    made.style.color = colour;
    return made;
  }

  // Figures

  const short = (value) =>
    (Math.abs(value) < 1000 ? Number(value.toPrecision(3)) : Math.round(value))
      .toLocaleString("en-US", { maximumFractionDigits: 9 });

  function scaled(value, step, units) {
    let index = 0;
    while (index + 1 < units.length && Math.abs(value) >= 0.9995 * step ** (index + 1)) index++;
    return `${short(value / step ** index)} ${units[index]}`;
  }

  const UNITS = {
    number: short,
    share: (value) => `${short(value * 100)}%`,
    seconds: (value) => scaled(value * 1e6, 1000, ["µs", "ms", "s"]),
    bytes: (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]),
    gigabytes_per_second: (value) => `${short(value)} GB/s`,
    times: (value) => `${short(value)}×`,
  };

  const isCategorical = (axis) => axis.categories.length > 0;
  const show = (axis, value) => (isCategorical(axis) ? axis.categories[value] : UNITS[axis.unit](value));
  /** As `show`, but a value that rounds to a limit says on which side it is. */
  function showBeside(axis, value, limits) {
    const limit = limits.find((limit) => limit !== value && show(axis, limit) === show(axis, value));
    if (limit === undefined) return show(axis, value);
    return `${value > limit ? "just over" : "just under"} ${show(axis, limit)}`;
  }
  const fits = (axis, value) => value !== null && (!axis.log || value > 0);

  /** Lines of [label, value], where a label is a list of nodes and strings. */
  const tip = (lines) =>
    element("div", "tip", ...lines.flatMap(([label, value]) => [element("span", "", ...label), element("b", "", value)]));

  // ECharts options

  /** Ends and base of a log axis: ends close to the data, and few enough ticks to read. */
  function logScale(axis, values, most) {
    const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [1, 1];
    const steps = { bytes: [2, 4, 16, 1024], times: [2, 4, 10] }[axis.unit] ?? [10];
    const scales = steps.map((logBase) => {
      const [bottom, top] = [low, high].map((end) => Math.log(end) / Math.log(logBase));
      const from = Math.floor(bottom + 1e-9);
      const to = Math.max(Math.ceil(top - 1e-9), from + 1);
      // An end that the data hardly uses moves in, and loses its label.
      const [trimMin, trimMax] = [bottom - from > 0.6, to - top > 0.6].map((unused) => unused && to - from > 2);
      const [min, max] = [trimMin ? bottom - 0.15 : from, trimMax ? top + 0.15 : to].map((end) => logBase ** end);
      return { logBase, min, max, splitNumber: to - from, trimMin, trimMax };
    });
    return scales.find((scale) => scale.splitNumber <= most) ?? scales.at(-1);
  }

  /** An x axis gets the plot's `width`, to choose how many labels fit. */
  function axisOption(axis, values, width) {
    const isX = width !== undefined;
    const option = {
      type: "value",
      name: axis.title,
      nameLocation: "middle",
      nameGap: isX ? 26 : 12,
      nameTextStyle: { color: css("--soft"), fontSize: 12 },
      axisLine: { show: isX, onZero: false, lineStyle: { color: css("--rule") } },
      axisTick: { show: false },
      splitLine: { show: !isX, lineStyle: { color: css("--rule") } },
      axisLabel: { color: css("--soft"), fontSize: 11, hideOverlap: true },
    };
    if (isCategorical(axis)) {
      const clip = (name) => (name.length > 24 ? `…${name.slice(-23)}` : name);
      option.axisLabel.formatter = clip;
      const labelWidth = 12 + 6.2 * axis.categories.reduce((most, name) => Math.max(most, clip(name).length), 0);
      if (isX) option.axisLabel.interval = Math.ceil((axis.categories.length * labelWidth) / (width - 50)) - 1;
      return { ...option, type: "category", data: axis.categories };
    }
    option.axisLabel.formatter = UNITS[axis.unit];
    if (axis.log) {
      const { trimMin, trimMax, ...scale } = logScale(axis, values, isX ? width / 60 : 7);
      Object.assign(option.axisLabel, { showMinLabel: !trimMin, showMaxLabel: !trimMax });
      Object.assign(option.splitLine, { showMinLine: !trimMin, showMaxLine: !trimMax });
      return { ...option, type: "log", ...scale };
    }
    const isFull = axis.unit === "share" && Math.max(...values) > 0.8;
    return { ...option, splitNumber: 4, ...(isFull && { min: 0, max: 1, interval: 0.25 }) };
  }

  function traceColour(trace) {
    const palette = colours("--series");
    const own = { flags: "--alert", level: "--ink" }[trace.mark];
    return own ? css(own) : palette[trace.colour % palette.length];
  }

  /** The ECharts series that draw one trace. */
  function seriesOf(trace, index) {
    const [color, data] = [traceColour(trace), trace.points];
    const common = { color, data, emphasis: { disabled: true } };
    const bandEdge = { ...common, type: "line", stack: `band ${index}`, symbol: "none", lineStyle: { opacity: 0 }, z: 1 };
    switch (trace.mark) {
      case "line":
        return [{ ...common, type: "line", symbol: "circle", symbolSize: data.length > 16 ? 3 : 5, showAllSymbol: true, z: 4 }];
      case "dashed":
        return [{ ...common, type: "line", symbol: "none", lineStyle: { type: [5, 4], width: 1.5 }, z: 5 }];
      case "level": {
        // It spans a second x axis, which nobody sees.
        const across = [0, 1].map((x) => [x, data[0][1]]);
        return seriesOf({ ...trace, mark: "dashed", points: across }).map((line) => ({ ...line, color, xAxisIndex: 1, tooltip: { show: false } }));
      }
      case "dots":
        return [{ ...common, type: "scatter", symbolSize: 6, itemStyle: { opacity: data.length > 12 ? 0.45 : 0.9 } }];
      case "ring":
        return [{ ...common, type: "scatter", symbolSize: 13, itemStyle: { color: css("--card"), borderColor: color, borderWidth: 3, opacity: 1 }, z: 7 }];
      case "flags":
        return [{ ...common, type: "scatter", symbol: "diamond", symbolSize: 9, itemStyle: { opacity: 0.9 }, z: 6 }];
      case "bars":
        return [{ ...common, type: "bar", stack: "bars", barCategoryGap: "22%", barMaxWidth: 56 }];
      case "band":
        return [
          { ...bandEdge, data: data.map(([x, low]) => [x, low]) },
          { ...bandEdge, data: data.map(([x, low, high]) => [x, high - low]), areaStyle: { opacity: 0.14 } },
        ];
    }
  }

  /** The request nearest to the pointer's height, among those at one x. */
  function requestAt(traces, at, pointer) {
    const requests = traces.flatMap(({ labels, points }) =>
      labels.flatMap((label, index) => (points[index][0] === at ? [[label, pointer(points[index])]] : [])),
    );
    return requests.sort((a, b) => a[1] - b[1]).slice(0, 1).map(([label]) => [[`request ${label}`], ""]);
  }

  /** `pointer` gives a point's distance from the pointer. */
  function tracesOption({ x, y, traces: all }, hidden, width, pointer) {
    const drawable = ({ mark }) => ([at, ...heights]) => (mark === "level" || fits(x, at)) && heights.every((height) => fits(y, height));
    const traces = all
      .filter((trace) => !hidden.has(trace.name))
      .map((trace) => ({ ...trace, points: trace.points.filter(drawable(trace)) }))
      .filter((trace) => trace.points.length);
    const points = traces.flatMap((trace) => trace.points);
    const limits = traces.filter((trace) => trace.mark === "level").map((trace) => trace.points[0][1]);
    const stacked = traces.some((trace) => trace.mark === "bars");

    /** Every trace's value at one x; several dots there become a range. */
    const linesAt = (at) =>
      traces.flatMap((trace) => {
        const heights = trace.points.filter((point) => point[0] === at).flatMap((point) => point.slice(1));
        const label = trace.mark === "ring" ? `${trace.name}, as planned` : trace.name;
        if (!heights.length) {
          if (!["line", "ring"].includes(trace.mark)) return [];
          // Two files seldom have their points at the same places.
          const [near, height] = trace.points.reduce((best, point) => (Math.abs(point[0] - at) < Math.abs(best[0] - at) ? point : best));
          return [[[swatch(trace.mark, traceColour(trace)), `${label}, at ${show(x, near)}`], show(y, height)]];
        }
        const ends = new Set([Math.min(...heights), Math.max(...heights)].map((end) => showBeside(y, end, limits)));
        const name = ends.size > 1 ? `${label}, range` : label;
        return [[[swatch(trace.mark, traceColour(trace)), name], [...ends].join(" to ")]];
      });
    return {
      xAxis: [
        { ...axisOption(x, points.map((point) => point[0]).filter((at) => at !== null), width), ...(isCategorical(x) && { boundaryGap: stacked }) },
        { type: "value", min: 0, max: 1, show: false, axisPointer: { show: false } },
      ],
      yAxis: axisOption(y, stacked ? [1] : points.flatMap((point) => point.slice(1))),
      series: traces.flatMap(seriesOf),
      tooltip: {
        trigger: "axis",
        axisPointer: { axis: "x", snap: true, lineStyle: { color: css("--soft") } },
        formatter: ([{ value: [at] }]) => tip([[[x.title], show(x, at)], ...linesAt(at), ...requestAt(all.filter(({ name }) => !hidden.has(name)), at, pointer)]),
      },
    };
  }

  /** Every map on the page, with its file. They share one choice of metric and one colour scale. */
  const maps = [];
  const mapsLike = ({ value }) => maps.filter(({ plot }) => plot.value.title === value.title);

  /** A map's colours run over this range. A share always uses the whole. */
  function mapRange(plot) {
    const [value, cells] = [plot.value, mapsLike(plot).flatMap((map) => map.plot.cells)];
    if (isCategorical(value)) return [0, value.categories.length - 1];
    return [0, value.unit === "share" ? 1 : Math.ceil(cells.reduce((most, cell) => Math.max(most, cell[2]), 1))];
  }

  const mapColours = ({ value }) =>
    isCategorical(value) ? colours("--series").slice(0, value.categories.length) : colours("--ramp");

  /** The value of one layer and head in each file that has it. */
  function mapLines(own, [column, row]) {
    const place = [show(own.x, column), show(own.y, row)];
    const files = new Map(mapsLike(own).map(({ file, plot }) => [file, plot]));
    const values = [...files].map(([file, { x, y, value, cells }]) => {
      const cell = cells.find((cell) => show(x, cell[0]) === place[0] && show(y, cell[1]) === place[1]);
      return [[files.size > 1 ? file : value.title], cell && cell[2] !== null ? show(value, cell[2]) : "-"];
    });
    return [[[own.x.title], place[0]], [[own.y.title], place[1]], ...values];
  }

  function mapOption(plot, width) {
    const { x, y, cells } = plot;
    const [min, max] = mapRange(plot);
    return {
      xAxis: { ...axisOption(x, [], width), axisLine: { show: false } },
      yAxis: { ...axisOption(y, []), inverse: true, splitLine: { show: false } },
      visualMap: { type: "continuous", show: false, min, max, inRange: { color: mapColours(plot) } },
      series: [{
        type: "heatmap",
        data: cells.filter((cell) => cell[2] !== null),
        progressive: 0,
        itemStyle: { borderColor: css("--card"), borderWidth: cells.length > 1500 ? 0.5 : 1.5 },
        emphasis: { itemStyle: { borderColor: css("--ink") } },
      }],
      tooltip: { formatter: ({ value: cell }) => tip(mapLines(plot, cell)) },
    };
  }

  function optionOf(plot, hidden, width, pointer) {
    const option = plot.kind === "map" ? mapOption(plot, width) : tracesOption(plot, hidden, width, pointer);
    const look = { confine: true, backgroundColor: css("--card"), borderColor: css("--rule"), textStyle: { color: css("--ink") } };
    return {
      ...option,
      animation: false,
      textStyle: { fontFamily: getComputedStyle(document.body).fontFamily },
      grid: { left: 2, right: 8, top: 10, bottom: 2, outerBoundsMode: "same", outerBoundsContain: "all" },
      tooltip: { ...look, transitionDuration: 0, ...option.tooltip },
    };
  }

  // Legends are HTML, which wraps on a phone where ECharts' own would overlap the plot.

  function mapLegend(plot) {
    const shades = mapColours(plot);
    if (isCategorical(plot.value)) {
      return plot.value.categories.map((name, index) => element("span", "", swatch("bars", shades[index]), name));
    }
    const ramp = swatch("ramp", "");
    ramp.style.background = `linear-gradient(to right, ${shades})`;
    const [low, high] = mapRange(plot).map((end) => show(plot.value, end));
    return [element("span", "", plot.value.title), element("span", "", low, ramp, high)];
  }

  function tracesLegend({ traces }, hidden, redraw) {
    const firsts = traces.filter((trace, index) => traces.findIndex(({ name }) => name === trace.name) === index);
    return firsts.map((trace) => {
      const flip = () => {
        if (!hidden.delete(trace.name)) hidden.add(trace.name);
        redraw();
      };
      return toggle(!hidden.has(trace.name), flip, swatch(trace.mark, traceColour(trace)), trace.name);
    });
  }

  // Saved plots

  const SAVED = { width: 720, margin: 12, line: 20, font: "Helvetica, Arial, sans-serif", pngScale: 3 };
  const UNIT_NAMES = { share: "share", seconds: "s", bytes: "bytes", gigabytes_per_second: "GB/s", times: "times" };

  function svgElement(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
    made.append(...children);
    return made;
  }

  /** Each entry is a colour, a name and a mark. A colour scale is shown as its steps. */
  function legendEntries(plot, hidden) {
    if (plot.kind !== "map") {
      const shown = plot.traces.filter(({ name }, index, all) => !hidden.has(name) && all.findIndex((it) => it.name === name) === index);
      return shown.map((trace) => [traceColour(trace), trace.name, trace.mark]);
    }
    const [shades, [low, high]] = [mapColours(plot), mapRange(plot)];
    const steps = shades.map((shade, index) => [shade, show(plot.value, low + ((high - low) * index) / (shades.length - 1))]);
    return [["none", `${plot.value.title}:`], ...steps];
  }

  /** `text` in lines that are at most `width` wide in `pen`'s font. A longer word is cut where it must be. */
  function wrapped(text, pen, width) {
    const pieces = text.split(/(?<= )/).flatMap((word) => (pen.measureText(word).width > width ? [...word] : [word]));
    return pieces.reduce((lines, piece) => {
      const fitsLine = lines.length && pen.measureText(lines.at(-1) + piece).width <= width;
      return fitsLine ? lines.with(-1, lines.at(-1) + piece) : [...lines, piece];
    }, []);
  }

  /** A picture that stands alone: light, with its title, its source, its caption and a legend. */
  function standalone({ title, notes, plot, hidden }) {
    const { width, margin, line, font } = SAVED;
    const theme = root.dataset.theme;
    root.dataset.theme = "light";
    const pen = Object.assign(document.createElement("canvas").getContext("2d"), { font: `12px ${font}` });
    const parts = [svgElement("text", { x: margin, y: line, "font-size": 15, "font-weight": 600 }, title)];
    let [x, y] = [margin, 2 * line];
    for (const text of notes.filter(Boolean).flatMap((note) => wrapped(note, pen, width - 2 * margin))) {
      parts.push(svgElement("text", { x, y, "font-size": 12, fill: css("--soft") }, text));
      y += 0.8 * line;
    }
    y += 0.4 * line;
    for (const [fill, name, mark] of legendEntries(plot, hidden)) {
      const room = 36 + pen.measureText(name).width;
      if (x > margin && x + room > width) [x, y] = [margin, y + line];
      const stroke = { x1: x, x2: x + 14, y1: y - 4, y2: y - 4, stroke: fill, "stroke-width": 2, "stroke-dasharray": mark === "line" ? "none" : "5 4" };
      parts.push(["line", "dashed", "level"].includes(mark) ? svgElement("line", stroke) : svgElement("rect", { x, y: y - 10, width: 12, height: 12, fill }));
      parts.push(svgElement("text", { x: x + 19, y, "font-size": 12 }, name));
      x += room;
    }
    const size = { width: width - 2 * margin, height: Math.max(340, plotHeight(plot)) };
    const option = optionOf(plot, hidden, size.width);
    option.textStyle.fontFamily = font;
    const chart = echarts.init(element("div", ""), null, { renderer: "svg", ...size });
    chart.setOption(option);
    parts.push(svgElement("g", { transform: `translate(${margin} ${y + margin})` }, chart.getDom().querySelector("svg").cloneNode(true)));
    chart.dispose();
    root.dataset.theme = theme;
    const height = y + size.height + 2 * margin;
    const svg = svgElement("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": font });
    svg.append(svgElement("rect", { width, height, fill: "#fff" }), ...parts);
    return new XMLSerializer().serializeToString(svg);
  }

  async function toPng(svg) {
    const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
    await image.decode();
    const [width, height] = [image.width, image.height].map((side) => side * SAVED.pngScale);
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").drawImage(image, 0, 0, width, height);
    return new Promise((resolve) => canvas.toBlob(resolve));
  }

  /** The plot with every point of the traces that draw only a sample. */
  async function unsampled(plot, section) {
    if (!plot.traces?.some((trace) => trace.sample_of)) return plot;
    const packed = Uint8Array.from(atob(section.querySelector(".unsampled").textContent), (byte) => byte.charCodeAt(0));
    const lists = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
    const whole = (trace, [list, columns]) => ({
      ...trace,
      points: lists[list].map((row) => columns.map((column) => row[column])),
      labels: lists[list].map((row) => (row.at(-1) === null ? `row ${row[0]}` : `${row.at(-1)} (row ${row[0]})`)),
    });
    return { ...plot, traces: plot.traces.map((trace) => (trace.sample_of ? whole(trace, trace.sample_of) : trace)) };
  }

  function toCsv(plot) {
    const heading = (axis) => (UNIT_NAMES[axis.unit] ? `${axis.title} (${UNIT_NAMES[axis.unit]})` : axis.title);
    const plain = (axis, value) => (isCategorical(axis) ? axis.categories[value] : value);
    const { x, y, value } = plot;
    const rows = plot.kind === "map"
      ? [[x, y, value].map(heading), ...plot.cells.map((cell) => [x, y, value].map((axis, at) => plain(axis, cell[at])))]
      : [["series", "drawn as", heading(x), heading(y), "upper end", "request"], ...plot.traces.flatMap(({ name, mark, points, labels }) =>
          points.map((point, index) => [name, mark, plain(x, point[0]), point[1], point[2], labels[index]]))];
    // A spreadsheet would run text that starts like a formula.
    const cell = (it) => (typeof it === "string" ? `"${it.replace(/^\s*[=+\-@]/, "'$&").replaceAll('"', '""')}"` : (it ?? ""));
    return rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");
  }

  /** `current` gives what the figure shows. */
  function saveButtons(current) {
    const csv = async ({ plot, section }) => toCsv(await unsampled(plot, section));
    const contents = { svg: standalone, png: (shown) => toPng(standalone(shown)), csv };
    return Object.entries(contents).map(([format, content]) => {
      const onclick = async () => {
        const download = `${current().title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")}.${format}`;
        const href = URL.createObjectURL(new Blob([await content(current())]));
        Object.assign(document.createElement("a"), { href, download }).click();
      };
      return Object.assign(element("button", "", format.toUpperCase()), { type: "button", onclick });
    });
  }

  function plotHeight({ y }) {
    const rows = y.categories.length;
    return rows ? Math.min(600, Math.max(180, 60 + 18 * rows)) : printing ? 190 : 250;
  }

  /** Replaces a row of buttons, and keeps the keyboard's place in it. */
  function refill(row, children) {
    const focused = [...row.children].indexOf(document.activeElement);
    row.replaceChildren(...children);
    children[focused]?.focus();
  }

  const mapChoice = { index: 0, draws: [] };

  /** Sets up one figure, and returns the function that draws it. */
  function mount(figure) {
    const plots = JSON.parse(figure.querySelector("script").textContent);
    const [buttons, legend, canvas] = ["switch", "legend", "plot"].map((name) => element("div", name));
    const title = figure.querySelector("h3").textContent;
    const isMap = plots[0][1].kind === "map";
    if (isMap) maps.push(...plots.map(([, plot]) => ({ file: figure.dataset.file, plot })));
    const choice = isMap ? mapChoice : { index: 0, draws: [] };
    choice.draws.push(draw);
    const section = figure.closest("section");
    const source = new Set([section.querySelector("h2").textContent, figure.dataset.file].filter(Boolean));
    const notes = [[...source].join(", "), figure.querySelector("figcaption p").textContent];
    const current = () => {
      const [name, plot] = plots[choice.index];
      return { title: plots.length > 1 ? `${title}: ${name}` : title, notes, plot, hidden, section };
    };
    figure.append(...(plots.length > 1 ? [buttons] : []), legend, canvas, element("div", "save", "Save as", ...saveButtons(current)));
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", title);
    const chart = echarts.init(canvas, null, { renderer: "svg" });
    const hidden = new Set();
    let pointerY = 0;
    canvas.addEventListener("pointermove", (event) => (pointerY = event.clientY - canvas.getBoundingClientRect().top), true);
    const pointer = (point) => Math.abs(chart.convertToPixel("grid", point)[1] - pointerY);

    function draw() {
      const plot = plots[choice.index][1];
      const choose = (index) => () => {
        choice.index = index;
        choice.draws.forEach((each) => each());
      };
      refill(buttons, plots.map(([name], index) => toggle(index === choice.index, choose(index), name)));
      refill(legend, plot.kind === "map" ? mapLegend(plot) : tracesLegend(plot, hidden, draw));
      const height = plotHeight(plot);
      canvas.style.height = `${height}px`;
      const width = printing ? PRINT_WIDTHS[figure.classList.contains("wide") ? "wide" : "half"] : canvas.clientWidth;
      chart.resize({ width, height });
      chart.setOption(optionOf(plot, hidden, width, pointer), true);
    }
    new ResizeObserver(() => printing || canvas.clientWidth === chart.getWidth() || requestAnimationFrame(draw)).observe(canvas);
    return draw;
  }

  for (const frame of document.querySelectorAll(".table div")) {
    const hint = element("p", "hint", "Scroll sideways for more columns →");
    frame.before(hint);
    new ResizeObserver(() => (hint.hidden = frame.scrollWidth <= frame.clientWidth)).observe(frame);
    // A figure whose first digits are under the pinned column would read as another, so it goes whole.
    frame.addEventListener("scroll", () => {
      const rows = [...frame.querySelector("table").rows];
      const [pinned, ...others] = [...rows[0].cells].map((cell) => cell.getBoundingClientRect());
      const covered = others.map(({ left }) => left + CELL_PADDING < pinned.right);
      rows.forEach(({ cells }) => covered.forEach((is, at) => cells[at + 1].classList.toggle("covered", is)));
    });
  }

  // Theme and print

  const systemDark = matchMedia("(prefers-color-scheme: dark)");
  const themeButton = document.getElementById("theme");
  const draws = [...document.querySelectorAll("figure")].map(mount);
  let chosenDark = null;
  let printing = false;
  const isDark = () => chosenDark ?? systemDark.matches;

  function paint() {
    root.dataset.theme = isDark() && !printing ? "dark" : "light";
    themeButton.textContent = isDark() ? "Light theme" : "Dark theme";
    draws.forEach((draw) => draw());
  }

  themeButton.hidden = false;
  themeButton.onclick = () => {
    chosenDark = !isDark();
    paint();
  };
  systemDark.addEventListener("change", paint);

  let folded = [];
  addEventListener("beforeprint", () => {
    printing = true;
    folded = [...document.querySelectorAll(".table:not([open])")];
    folded.forEach((table) => (table.open = true));
    paint();
  });
  addEventListener("afterprint", () => {
    printing = false;
    folded.forEach((table) => (table.open = false));
    paint();
  });
  paint();
})();
