//! Describes blocks to the kernels of `blocks.cu`.

use bytemuck::{Pod, Zeroable};

use crate::{
    Coding, Damaged, Piece, block,
    piece::{Block, SLOT_OVERHEAD},
};

/// The kernels `encode` and `decode`, terminated. Each takes a team of threads for each block.
pub const BLOCKS_PTX: &str = concat!(include_str!("blocks.ptx"), "\0");

/// Where a block's values lie among its piece's bytes. It is `Shape` in `blocks.cu`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BlockShape {
    offset: u32,
    row_stride: u32,
    column_stride: u32,
    /// Later rows are read as this one, which may lie before the block.
    last_row: i32,
    width: u16,
    rows: u16,
    element: u16,
    /// The scheme to encode with.
    tag: u16,
}

impl BlockShape {
    /// The room that `encode` needs: the code's length as a `u32`, and then the code.
    pub fn slot_bytes(&self) -> usize {
        SLOT_OVERHEAD + 2 * usize::from(self.rows) * usize::from(self.width)
    }
}

impl Piece {
    /// Its blocks in the order of their codes. Each lies within [`Piece::raw_bytes`].
    ///
    /// `written` has the effect of [`Piece::mask_unwritten`].
    pub fn block_shapes(&self, coding: &Coding, written: u32) -> impl Iterator<Item = BlockShape> {
        let element = self.content.split().1;
        let (size, tokens) = (element.bytes(), self.tokens.len());
        let has_columns = self.content.has_key_columns();
        let is_masked = has_columns && !coding.is_exact() && written > self.tokens.start;
        let end = i64::from(if is_masked { written } else { u32::MAX });
        self.plain_blocks().map(move |it| {
            let (width, token) = (it.grid.row_bytes / 2, (it.token - self.tokens.start) as usize);
            let page = (it.head - self.heads.start) as usize * tokens * self.cell_bytes;
            let (offset, row_stride, column_stride) = match (has_columns, it.is_keys) {
                (false, _) => (it.offset / 2 * size, it.grid.stride / 2 * size, size),
                (true, true) => (page + token * size, size, tokens * size),
                (true, false) => (page + (tokens + token) * width * size, width * size, size),
            };
            BlockShape {
                offset: offset as u32,
                row_stride: row_stride as u32,
                column_stride: column_stride as u32,
                last_row: (end - 1 - i64::from(it.token)).min(it.grid.rows as i64) as i32,
                width: width as u16,
                rows: it.grid.rows as u16,
                element: element as u16,
                tag: it.scheme(coding, self).tag().into(),
            }
        })
    }

    /// Takes its code off the front of `coded`, and appends each block's length to `lengths`. It
    /// reads no value. `decode` stays in bounds on any block that passes.
    pub fn check_blocks(&self, coded: &mut &[u8], lengths: &mut Vec<usize>) -> Result<(), Damaged> {
        for it in self.plain_blocks() {
            let (.., bytes) = block::check(it.grid, coded)?;
            *coded = &coded[bytes..];
            lengths.push(bytes);
        }
        Ok(())
    }

    fn plain_blocks(&self) -> impl Iterator<Item = Block> + use<> {
        self.in_bf16_rows().as_ref().map_or(self, |plain| &plain.0).blocks()
    }
}
