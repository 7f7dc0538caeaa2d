# Determined sources this in the task's container, before the trial starts. It adds what the image
# lacks. The image's torch, torchvision, NumPy and Determined are held at the versions that it has.
unite_held=$(mktemp)
python3 -m pip list --format=freeze | grep -iE '^(torch|torchvision|numpy|determined)==' >"$unite_held"
python3 -m pip install --quiet --constraint "$unite_held" \
    'yacs>=0.1.8' 'pillow>=10.1' 'ruamel.yaml>=0.17' 'tensorboard>=2.9' \
    'huggingface_hub>=0.25' 'safetensors>=0.4' 'tqdm>=4.60' 'matplotlib>=3.6' 'scipy>=1.9' \
    'timm>=1.0'
rm "$unite_held"
