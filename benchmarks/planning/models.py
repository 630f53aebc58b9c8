"""The real models, each with batches to plan on and other batches to judge by."""

import dataclasses
import io
import shutil
import subprocess
import wave
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images

TOKENS = 32
# Of Python's language reference, which comes with Python. The first two are for planning.
TOPICS = ("execmodel", "objects", "exceptions", "assignment")
QUESTIONS = (
    "Translate to German: The weather is fine, so we will walk to the station.",
    "Answer the question: Why do leaves change their colour in the autumn?",
    "Translate to French: My sister bought a new bicycle last week.",
    "Summarize: The council met on Monday and voted to repair the old bridge.",
)
SENTENCES = ("Good morning.", "Nine boats.")


@dataclasses.dataclass
class Case:
    name: str
    loader: str  # A class of Transformers.
    metric: str
    make_batches: Callable  # Of the model's name and the model.
    generates: bool = False

    def load(self, dtype=torch.float32):
        return getattr(transformers, self.loader).from_pretrained(self.name, dtype=dtype).eval()

    def batches(self, model):
        """Those to plan on, and those to judge by."""
        batches = self.make_batches(self.name, model)
        return batches[: len(batches) // 2], batches[len(batches) // 2 :]


def prose(name, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (" ".join(topics[topic].split("\n", 2)[2].split()) for topic in TOPICS)
    options = {"return_tensors": "pt", "truncation": True, "max_length": TOKENS}
    return [{"input_ids": tokenizer(text, **options).input_ids} for text in texts]


def questions(name, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = []
    for question in QUESTIONS:
        ids = tokenizer(question, return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=16, do_sample=False)
        batches.append({"input_ids": ids, "decoder_input_ids": answer})
    return batches


def photos(name, model):
    """Crops of scikit-learn's two photographs: the left halves, and then the right ones."""
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    images = (torch.tensor(np.stack(load_sample_images().images)) / 255 - mean) / deviation
    halves = images.permute(0, 3, 1, 2)[:, :, 50:370].chunk(2, dim=-1)
    resize = torch.nn.functional.interpolate
    return [{"pixel_values": resize(half, (112, 112), mode="area").contiguous()} for half in halves]


def speak(sentence):
    """The sentence at 16 kHz."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("The speech models need the espeak-ng program to make their input.")
    sound = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True)
    with wave.open(io.BytesIO(sound.stdout)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        return resample_poly(samples, 16000, file.getframerate()).astype(np.float32)


def speech(name, model):
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    return [dict(extract(speak(s), sampling_rate=16000, return_tensors="pt")) for s in SENTENCES]


def transcribed_speech(name, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, language="en", task="transcribe")
    return [
        {**batch, "decoder_input_ids": tokenizer(f" {sentence}", return_tensors="pt").input_ids}
        for batch, sentence in zip(speech(name, model), SENTENCES, strict=True)
    ]


CASES = {
    "flan-t5-small": Case("google/flan-t5-small", "AutoModelForSeq2SeqLM", "kl", questions, True),
    "SmolLM2-135M": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "kl", prose, True
    ),
    "distilgpt2": Case("distilbert/distilgpt2", "AutoModelForCausalLM", "kl", prose, True),
    "all-MiniLM-L6-v2": Case("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "l2", prose),
    "distilbert-sst-2": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "l2",
        prose,
    ),
    "dinov2-small": Case("facebook/dinov2-small", "AutoModel", "l2", photos),
    "resnet-50": Case("microsoft/resnet-50", "AutoModelForImageClassification", "l2", photos),
    "whisper-tiny": Case(
        "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "kl", transcribed_speech
    ),
    "wav2vec2-base": Case("facebook/wav2vec2-base-960h", "AutoModelForCTC", "kl", speech),
}
