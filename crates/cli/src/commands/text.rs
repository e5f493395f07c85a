//! The flags of every command that reads text.

use kvferry_studies::{TextFormat, TextOptions};

use crate::failure::Failure;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct TextFlags {
    /// How to read the texts [default: by name and content]
    #[arg(long, value_enum, ignore_case = true, value_name = "FORMAT")]
    text_format: Option<FormatFlag>,
    /// The field of JSON records, or the column of CSV, that holds the text or the messages
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Put each text through the model's chat template
    #[arg(long)]
    chat: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum FormatFlag {
    /// The whole file is one text
    Plain,
    /// Each JSON record is one text
    Jsonl,
}

impl TextFlags {
    pub fn options(&self) -> Result<TextOptions, Failure> {
        let format = self.text_format.map(|format| match format {
            FormatFlag::Plain => TextFormat::Plain,
            FormatFlag::Jsonl => TextFormat::Jsonl,
        });
        if format == Some(TextFormat::Plain) && self.text_field.is_some() {
            return Err(Failure::usage(
                "plain text has no fields; leave out --text-format or --text-field",
            ));
        }
        Ok(TextOptions { format, field: self.text_field.clone(), chat: self.chat })
    }
}
