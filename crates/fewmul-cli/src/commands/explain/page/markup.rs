//! Pieces of HTML. Whatever comes from a model goes through [`escape`].

use crate::text;

/// Text that is safe between tags, and in an attribute within double quotes.
pub fn escape(text: &str) -> String {
    let text = text::printable(text).replace('&', "&amp;");
    text.replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A name from the model. `bdi` keeps right-to-left text from reordering its surroundings.
pub fn name(name: &str) -> String {
    match name {
        "" => "<i>unnamed</i>".to_owned(),
        _ => format!(r#"<bdi class="name">{}</bdi>"#, escape(name)),
    }
}

/// A link to a step's details. Steps count from 1.
pub fn step_link(index: usize, content: &str) -> String {
    format!(r##"<a href="#step-{}">{content}</a>"##, index + 1)
}

/// Labels, each with its HTML.
pub fn fact_list(facts: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let item = |(label, html)| format!("<dt>{label}</dt><dd>{html}</dd>\n");
    format!("<dl>\n{}</dl>", facts.into_iter().map(item).collect::<String>())
}
