//! Turns views into what is printed or saved. All text from a result file is escaped here.

pub(crate) mod csv;
pub(crate) mod html;
pub(crate) mod text;
