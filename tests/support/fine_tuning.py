"""The cells of a notebook that fine-tunes a pretrained transformer of 23 million parameters."""

LOAD = """
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
name = "sentence-transformers/all-MiniLM-L6-v2"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
good, bad = ("wonderful", "moving", "great fun", "superb"), ("dull", "a mess", "awful", "too long")
texts = [f"The film was {words}." for words in good + bad]
labels = torch.tensor([1] * len(good) + [0] * len(bad))
batch = tokenizer(texts, padding=True, return_tensors="pt")
"""
START = "optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []"
TRAIN = """
torch.manual_seed(len(losses))
model.train()
for _ in range(3):
    loss = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
"""
EDIT = """
optimizer.param_groups[0]["lr"] = 5e-5
model.bert.embeddings.requires_grad_(False)
texts[0] = "I loved every minute."
"""
EVALUATE = """
model.eval()
with torch.no_grad():
    predicted = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(-1)
accuracy = (predicted == labels).float().mean().item()
"""
