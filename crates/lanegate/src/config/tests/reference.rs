//! Generates the reference manual, and checks that the files in the repository are up to date.
//!
//! The key tables in `docs/configuration.md` come from `keys.rs`; the rest of that page is written by hand. The man
//! page `packaging/lanegate.conf.5` is that whole page in roff. To rewrite both files, run:
//! `UPDATE_REFERENCE=1 cargo test --package lanegate --lib reference`

use std::fmt::Write as _;
use std::path::Path;

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};
use roff::{Inline, Roff, bold, italic, line_break, roman};

use crate::config::schema::{Key, Property, Section};

const TABLE_START: &str = "<!-- Generated from config/keys.rs: ";
const TABLE_END: &str = "<!-- End of the generated table -->";
const INSTALLED_DOCS: &str = "/usr/share/doc/lanegate/docs";

/// The label of the table that lists the key, as it stands in the comment before that table.
fn table_label(section: Section, key: &Key) -> String {
    let is_dpdk_only = key.properties.iter().any(|property| matches!(property, Property::DpdkOnly(_)));
    let group = match key.has(Property::WgQuick) {
        true => "wg-quick",
        false if is_dpdk_only => "DPDK",
        false => "Lanegate",
    };
    format!("{section:?}, {group}")
}

fn all_keys() -> impl Iterator<Item = (Section, &'static Key)> {
    Section::ALL.into_iter().flat_map(|section| section.keys().iter().map(move |key| (section, key)))
}

fn table(label: &str) -> String {
    let mut table = String::from("| Key | Meaning | Default | Applied by |\n|---|---|---|---|\n");
    for (section, key) in all_keys().filter(|(section, key)| table_label(*section, key) == label) {
        let repeats = if key.has(Property::Repeats) { " May repeat." } else { "" };
        let applied_by = match section == Section::Port || key.has(Property::NeedsRestart) {
            true => "`restart`",
            false if key.has(Property::Command) => "`reload`, which does not run it",
            false => "`reload`",
        };
        let cells = [
            format!("`{} = {}`", key.name, key.syntax),
            format!("{}{repeats}", key.description.trim()),
            key.default.into(),
            applied_by.into(),
        ];
        writeln!(table, "| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | ")).unwrap();
    }
    table
}

fn with_fresh_tables(page: &str) -> String {
    let mut parts = page.split(TABLE_START);
    let mut fresh = parts.next().unwrap().to_owned();
    for part in parts {
        let (label, rest) = part.split_once(" -->").expect("a table's first comment is closed");
        let (_, rest) = rest.split_once(TABLE_END).expect("a comment marks the end of each table");
        write!(fresh, "{TABLE_START}{label} -->\n\n{}\n{TABLE_END}{rest}", table(label)).unwrap();
    }
    fresh
}

/// Turns Markdown into a man page. It panics on any construct that it does not know, so that no text is lost.
#[derive(Default)]
struct ManPage {
    roff: Roff,
    /// The text of the current paragraph, heading or table cell.
    text: Vec<Inline>,
    /// The font of the text that follows, unless that is the regular one.
    font: Option<fn(String) -> Inline>,
    link_target: String,
    column_titles: Vec<Vec<Inline>>,
    cells: Vec<Vec<Inline>>,
}

impl ManPage {
    fn render(markdown: &str) -> String {
        let mut page = Self::default();
        page.roff.control("\\\"", "Generated from docs/configuration.md. Do not edit.".split(' '));
        page.roff.control("TH", ["LANEGATE.CONF", "5", "\"\"", "Lanegate"]);
        // Hyphenation would split the names of keys.
        page.roff.control("nr", ["HY", "0"]).control("nh", []).control("ad", ["l"]);
        page.roff
            .control("SH", ["NAME"])
            .text([roman("lanegate.conf - configuration of a Lanegate gateway")]);
        Parser::new_ext(markdown, Options::ENABLE_TABLES).for_each(|event| page.take(event));
        page.roff.control("SH", ["SEE ALSO"]).text([roman("lanegate(8), wg(8), wg-quick(8).")]);
        page.roff.text([roman(format!("The files named above that end in .md are in {INSTALLED_DOCS}."))]);
        page.roff.render()
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Text(text) => self.text.push(self.font.unwrap_or(roman)(text.into_string())),
            Event::Code(code) => self.text.push(bold(code.into_string())),
            Event::SoftBreak => self.text.push(roman(" ")),
            Event::Start(Tag::Strong) => self.font = Some(bold),
            Event::Start(Tag::Emphasis) => self.font = Some(italic),
            Event::End(TagEnd::Strong | TagEnd::Emphasis) => self.font = None,
            Event::Start(Tag::Link { dest_url, .. }) => self.link_target = dest_url.into_string(),
            Event::End(TagEnd::Link) => self.text.push(roman(match self.link_target.split_once('#') {
                Some(("", heading)) => format!(" (see {})", heading.replace('-', " ").to_uppercase()),
                Some((file, _)) => format!(" ({file})"),
                None => format!(" ({})", self.link_target),
            })),
            Event::End(TagEnd::Heading(level)) => self.heading(level),
            Event::End(TagEnd::Paragraph) => self.block("PP", &[]),
            Event::End(TagEnd::Item) => self.block("IP", &["\\(bu", "2"]),
            Event::End(TagEnd::CodeBlock) => {
                self.roff.control("PP", []).control("RS", []);
                self.block("EX", &[]);
                self.roff.control("EE", []).control("RE", []);
            }
            Event::End(TagEnd::TableCell) => self.cells.push(std::mem::take(&mut self.text)),
            Event::End(TagEnd::TableHead) => self.column_titles = std::mem::take(&mut self.cells),
            Event::End(TagEnd::TableRow) => self.table_row(),
            Event::Html(html) if html.starts_with("<!--") => {}
            Event::Start(Tag::Heading { .. } | Tag::Paragraph | Tag::CodeBlock(_) | Tag::HtmlBlock)
            | Event::Start(Tag::List(None) | Tag::Item)
            | Event::Start(Tag::Table(_) | Tag::TableHead | Tag::TableRow | Tag::TableCell)
            | Event::End(TagEnd::List(_) | TagEnd::Table | TagEnd::HtmlBlock) => {}
            other => panic!("the man page cannot show {other:?}"),
        }
    }

    fn block(&mut self, request: &str, arguments: &[&str]) {
        if let Some(Inline::Roman(last)) = self.text.last_mut() {
            last.truncate(last.trim_end().len());
        }
        self.roff.control(request, arguments.iter().copied()).text(std::mem::take(&mut self.text));
    }

    fn heading(&mut self, level: HeadingLevel) {
        let words = self.text.drain(..).map(|inline| match inline {
            Inline::Roman(text) | Inline::Bold(text) | Inline::Italic(text) => text.to_uppercase(),
            Inline::LineBreak => " ".into(),
        });
        let title: String = words.collect();
        match level {
            HeadingLevel::H1 => self.roff.control("SH", ["DESCRIPTION"]),
            HeadingLevel::H2 => self.roff.control("SH", [title.as_str()]),
            _ => self.roff.control("SS", [title.as_str()]),
        };
    }

    /// A terminal is too narrow for the tables. So a row becomes a term, its meaning, and a line for each other cell.
    fn table_row(&mut self) {
        let mut cells = self.cells.drain(..);
        self.roff.control("TP", []).text(cells.next().unwrap());
        let mut body = cells.next().unwrap();
        for (title, cell) in self.column_titles[2..].iter().zip(cells) {
            body.extend([vec![line_break()], title.clone(), vec![roman(": ")], cell].concat());
        }
        self.roff.text(body);
    }
}

#[test]
fn the_reference_has_every_key_and_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let page = with_fresh_tables(&std::fs::read_to_string(root.join("docs/configuration.md")).unwrap());
    for (section, key) in all_keys() {
        let marker = format!("{TABLE_START}{} -->", table_label(section, key));
        assert!(page.contains(&marker), "no table lists {}; add `{marker}` and `{TABLE_END}`", key.name);
    }
    let man_page = ManPage::render(&page);
    for (file, fresh) in [("docs/configuration.md", page), ("packaging/lanegate.conf.5", man_page)] {
        if std::env::var_os("UPDATE_REFERENCE").is_some() {
            std::fs::write(root.join(file), &fresh).unwrap();
        }
        assert!(
            std::fs::read_to_string(root.join(file)).unwrap() == fresh,
            "{file} is out of date; run `UPDATE_REFERENCE=1 cargo test --package lanegate --lib reference`"
        );
    }
}
