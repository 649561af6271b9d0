"""BERT's real architecture at a tiny size."""


def write_bert(directory):
    """With random weights, in which a word's vector hardly depends on its place or its neighbours."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "car", "blue", "sky", "street", "called", "."]
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **shape))
    model.embeddings.word_embeddings.weight.data *= 20
    model.save_pretrained(directory)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(directory)
    return str(directory)
