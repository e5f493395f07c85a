//! The page. Words and tables are plain HTML; `assets/page.js` draws the plots from inline JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::compress_to_vec_zlib;
use serde_json::json;

use crate::escape::{self, html};
use crate::view::{Chart, Finding, Headline, Section, Table};

const STYLE: &str = include_str!("../../assets/page.css");
const SCRIPT: &str = include_str!("../../assets/page.js");
const ECHARTS: &str = include_str!("../../assets/echarts/echarts.min.js");
/// Every page is a copy of ECharts, so every page carries its notices.
const NOTICES: [&str; 4] = [
    include_str!("../../assets/echarts/NOTICE"),
    include_str!("../../assets/echarts/LICENSE"),
    include_str!("../../assets/echarts/LICENSE-zrender"),
    include_str!("../../assets/echarts/LICENSE-d3"),
];

pub(crate) fn page(sections: &[Section]) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let links = each(sections.iter().enumerate(), |(index, section)| {
        let is_only_one = sections.iter().filter(|other| other.kind == section.kind).count() == 1;
        let name = if is_only_one { section.kind } else { &section.file };
        format!(r##"<a href="#part-{index}">{}</a>"##, html(name))
    });
    let body = each(sections.iter().enumerate(), |(index, shown)| section(index, shown));
    let notices = html_lines(&NOTICES.join("\n"));
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>kvferry report</title>
<style>{STYLE}</style>
</head>
<body>
<header class="bar"><h1><b>kvferry</b> report</h1><nav>{links}</nav><button id="theme" type="button" hidden></button></header>
<main>
<noscript><p class="warning">The plots need JavaScript. The sentences and tables do not.</p></noscript>
{body}</main>
<footer><details><summary>Written by kvferry {version}. Plots by Apache ECharts.</summary><pre>{notices}</pre></details></footer>
<script>{ECHARTS}</script>
<script>{SCRIPT}</script>
</body>
</html>
"#
    )
}

fn section(index: usize, section: &Section) -> String {
    let (title, file) = if section.subject.is_empty() {
        (&section.file, "")
    } else {
        (&section.subject, section.file.as_str())
    };
    let tables = section.tables.iter().filter(|shown| !shown.rows.is_empty());
    format!(
        r#"<section id="part-{index}">
<header><p class="kind">{kind} <span>{file}</span></p><h2>{title}</h2><ul class="facts">{facts}</ul></header>
{warnings}<dl class="headlines">{headlines}</dl>
<div class="findings">{findings}</div>
<div class="charts">{charts}</div>
{tables}{unsampled}</section>
"#,
        kind = section.kind,
        file = html(file),
        title = html(title),
        facts = each(&section.facts, |fact| format!("<li>{}</li>", html(fact))),
        warnings =
            each(&section.warnings, |text| format!("<p class=\"warning\">{}</p>", html(text))),
        headlines = each(&section.headlines, headline),
        findings = each(section.findings.chunk_by(|a, b| a.group == b.group), findings),
        charts = each(&section.charts, |shown| chart(shown, &section.file)),
        tables = each(tables.enumerate(), |(index, shown)| table(shown, index == 0)),
        unsampled = each(&section.unsampled, |json| {
            let packed = BASE64_STANDARD.encode(compress_to_vec_zlib(json.as_bytes(), 3));
            format!("<script class=\"unsampled\" type=\"text/plain\">{packed}</script>\n")
        }),
    )
}

fn headline(Headline { label, value, detail }: &Headline) -> String {
    format!("<div><dt>{label}</dt><dd><b>{}</b>{}</dd></div>", html(value), html(detail))
}

fn findings(group: &[Finding]) -> String {
    let heading = match group[0].group.as_str() {
        "" => String::new(),
        name => format!("<h3>{}</h3>", html(name)),
    };
    let items = each(group, |finding| {
        let class = if finding.concern { r#" class="concern""# } else { "" };
        let topic = finding.topic.replace('_', " ");
        format!("<dt{class}>{topic}</dt><dd>{}</dd>", sentence(&finding.text))
    });
    format!("<div>{heading}<dl>{items}</dl></div>")
}

/// As [`html`], with what stands between backticks set as code.
fn sentence(text: &str) -> String {
    if text.matches('`').count() % 2 == 1 {
        return html(text);
    }
    each(text.split('`').map(html).enumerate(), |(index, part)| match index % 2 {
        0 => part,
        _ => format!("<code>{part}</code>"),
    })
}

fn chart(chart: &Chart, file: &str) -> String {
    format!(
        "<figure{} data-file=\"{}\"><figcaption><h3>{}</h3><p>{}</p></figcaption>\
         <script type=\"application/json\">{}</script></figure>\n",
        if chart.wide { r#" class="wide""# } else { "" },
        html(chart.file.as_deref().unwrap_or(file)),
        html(&chart.title),
        html(&chart.caption),
        escape::json(&json!(chart.plots).to_string()),
    )
}

fn table(table: &Table, open: bool) -> String {
    let row = |tag: &str, cells: &[String], tone: Option<&&str>| {
        let cells = each(cells.iter().enumerate(), |(column, cell)| {
            let class = if column < table.word_columns { r#" class="words""# } else { "" };
            let text = if tag == "th" { html_lines(cell) } else { html(cell) };
            format!("<{tag}{class}>{text}</{tag}>")
        });
        format!("<tr{}>{cells}</tr>\n", each(tone, |tone| format!(r#" class="{tone}""#)))
    };
    format!(
        "<details class=\"table\"{}><summary>{}</summary><div tabindex=\"0\">\
         <table style=\"--columns: {}\"><thead>{}</thead><tbody>{}</tbody></table></div><p>{}</p></details>\n",
        if open { " open" } else { "" },
        html(&table.title),
        table.header.len(),
        row("th", &table.header, None),
        each(table.rows.iter().enumerate(), |(at, cells)| row("td", cells, table.tones.get(at))),
        html(&table.caption),
    )
}

/// As [`html`], but line breaks stay.
fn html_lines(text: &str) -> String {
    text.lines().map(html).collect::<Vec<_>>().join("\n")
}

fn each<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}
